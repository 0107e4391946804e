package crash

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// withData makes a mounted volume that holds 16 records.
func withData(t *testing.T, d *rig.Driver, content string) *rig.Volume {
	t.Helper()
	v := d.Create(content, smallest[content]).Mount()
	rig.WriteRecords(t, v.DataPath(), 16)
	require.Empty(t, v.Health())
	return v
}

func requireWhole(t *testing.T, v *rig.Volume) {
	t.Helper()
	rig.RequireRecords(t, v.Mount().DataPath(), 16)
	require.Empty(t, v.Health())
	v.Unmount()
	v.Fsck()
}

func expandError(v *rig.Volume) error {
	_, err := v.Expand(v.Size + 64*mib)
	return err
}

func TestHostFilesystemIsFull(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThinLoop} {
		lab.Run(t, kind.Name, 0, func(t *testing.T) {
			host := rig.HostFilesystem(t, rig.Ext4, gib)
			d := rig.Start(t, kind.LoopPool(host, "reserve=0"))
			v, spare := withData(t, d, rig.XFS), d.Create(rig.Block, mib)
			_, err := lab.Command(t.Context(), "fallocate", "--length", "2G", host+"/filler")
			require.ErrorContains(t, err, "No space")

			rig.RequireCode(t, expandError(v), codes.OutOfRange, "does not fit")
			rig.RequireCode(t, d.Plan(rig.Block, 8*mib).Create(), codes.ResourceExhausted, "does not fit")
			require.Equal(t, v.Size, rig.Length(t, v.Path()))
			if kind.Thin {
				require.Contains(t, v.Health(), "DEGRADED PoolAtRisk")
			} else {
				// The promise of a thick volume: it can still be filled.
				require.NoError(t, os.WriteFile(v.Target+"/more", make([]byte, 200*mib), 0o600))
				rig.Run(t, "sync", v.Target+"/more")
			}
			d.Restart()
			require.NoError(t, spare.Delete())

			require.NoError(t, os.Remove(host+"/filler"))
			require.NoError(t, expandError(v))
			requireWhole(t, v)
		})
	}
}

func TestHostFilesystemIsReadOnly(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		host := rig.HostFilesystem(t, rig.XFS, 4*gib)
		d := rig.Start(t, rig.ThickLoop.LoopPool(host))
		v := withData(t, d, rig.XFS)
		v.Unmount()
		rig.Run(t, "mount", "-o", "remount,ro", host)
		for range 2 {
			require.Contains(t, v.Health(), "is read-only")
			require.Zero(t, d.Capacity("default"))
			require.ErrorContains(t, d.Plan(rig.Block, mib).Create(), "read-only")
			for _, err := range []error{expandError(v), v.Stage(), v.Delete()} {
				require.ErrorContains(t, err, "read-only")
			}
			d.Restart()
		}
		rig.Run(t, "mount", "-o", "remount,rw", host)
		requireWhole(t, v)
	})
}

func TestPoolsDiskDidNotMount(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		host := rig.HostFilesystem(t, rig.XFS, 4*gib)
		device := rig.Run(t, "findmnt", "--noheadings", "--output", "SOURCE", host)
		d := rig.Start(t, rig.ThickLoop.LoopPool(host))
		v := withData(t, d, rig.XFS)
		v.Unmount()
		d.Kill()
		rig.Run(t, "umount", host)
		require.False(t, d.TryStart())
		require.Contains(t, d.Log(), "mount its disk")
		require.Empty(t, rig.Must(os.ReadDir(host))(t), "it must not become a new pool")

		// Even a driver that was told to start afresh must not call the old volumes deleted.
		sighting := rig.Must(filepath.Glob(d.StateDir() + "/pool-*.json"))(t)[0]
		require.Contains(t, d.Log(), "remove "+sighting)
		require.NoError(t, os.Remove(sighting))
		d.Start()
		rig.RequireCode(t, v.Delete(), codes.Unavailable, "not open here")
		require.Contains(t, v.Health(), "INACCESSIBLE PoolUnavailable")

		d.Kill()
		rig.Run(t, "mount", device, host)
		d.Start()
		requireWhole(t, v)
	})
}

func TestFilesChangedByHand(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ThickLoop.NewPool(t, 2*gib))
		v := withData(t, d, rig.XFS)
		v.Unmount()
		dir := filepath.Dir(v.Path())
		foreign := []string{d.Pool.Dir + "/notes.txt", d.Pool.Dir + "/volumes/backup.new/image", dir + ".bak/image", d.Pool.Dir + "/volumes/" + strings.Repeat("a", 32)}
		for _, path := range foreign {
			require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
			rig.WriteRecords(t, path, 1)
		}

		require.NoError(t, os.Rename(v.Path(), d.Dir+"/away"))
		for range 2 {
			require.Contains(t, v.Health(), "DATA_LOSS VolumeMissing")
			rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "image is missing")
			rig.RequireCode(t, v.Create(), codes.FailedPrecondition, "image is missing")
			require.NoFileExists(t, v.Path())
			d.Restart()
		}
		require.NoError(t, os.Rename(d.Dir+"/away", v.Path()))

		record := rig.Must(os.ReadFile(dir + "/volume.json"))(t)
		for text, phrase := range map[string]string{"{": "record cannot be read", `{"format":3,"content":"xfs"}`: "upgrade the driver"} {
			require.NoError(t, os.WriteFile(dir+"/volume.json", []byte(text), 0o600))
			d.Restart()
			require.Contains(t, v.Health(), phrase)
			require.ErrorContains(t, v.Stage(), phrase)
			require.ErrorContains(t, expandError(v), phrase)
			if text != "{" {
				require.ErrorContains(t, v.Delete(), phrase)
			}
		}
		require.NoError(t, os.WriteFile(dir+"/volume.json", record, 0o600))

		d.Kill()
		for text, phrase := range map[string]string{"": "holds volumes but no pool.json", `{"format":3}`: "upgrade the driver"} {
			require.NoError(t, os.RemoveAll(d.Pool.Dir+"/pool.json"))
			if text != "" {
				require.NoError(t, os.WriteFile(d.Pool.Dir+"/pool.json", []byte(text), 0o600))
			}
			require.False(t, d.TryStart())
			require.Contains(t, d.Log(), phrase)
		}
		require.NoError(t, os.WriteFile(d.Pool.Dir+"/pool.json", fmt.Appendf(nil, `{"format":1,"id":%q}`, strings.Split(v.ID, "-")[2]), 0o600))
		d.Start()
		requireWhole(t, v)
		require.NoError(t, v.Delete())
		for _, path := range foreign {
			rig.RequireRecords(t, path, 1)
		}
	})
}

func TestLogicalVolumeOfANewerFormat(t *testing.T) {
	lab.Run(t, "lvm", lab.LVM, func(t *testing.T) {
		d := rig.Start(t, rig.ThickLVM.NewPool(t, 64*mib))
		v := d.Create(rig.Block, 4*mib)
		d.Pool.Run(t, "lvchange", "--deltag", "headroom-csi.io/format=1", "--addtag", "headroom-csi.io/format=3", v.Path())
		d.Restart()
		for _, err := range []error{v.Stage(), expandError(v), v.Delete()} {
			require.ErrorContains(t, err, "upgrade the driver")
		}
		require.Equal(t, 4*mib, rig.Length(t, v.Path()))
	})
}

func TestSickFilesystemIsReported(t *testing.T) {
	for _, filesystem := range []string{rig.Ext4, rig.XFS} {
		lab.Run(t, filesystem, 0, func(t *testing.T) {
			d := rig.Start(t, rig.ThickLoop.NewPool(t, gib))
			v := withData(t, d, filesystem)
			rig.Run(t, "mount", "-o", "remount,ro", v.Staging)
			require.Contains(t, v.Health(), "DEGRADED VolumeReadOnly")
			v.Unmount()

			v.Mount()
			if device := rig.Run(t, "findmnt", "--noheadings", "--output", "SOURCE", v.Staging); filesystem == rig.Ext4 {
				require.NoError(t, os.WriteFile("/sys/fs/ext4/"+filepath.Base(device)+"/trigger_fs_error", []byte("test"), 0))
			} else {
				rig.Run(t, "xfs_io", "-x", "-c", "shutdown", v.Staging)
			}
			rig.Eventually(t, "the damage shows", func() bool { return strings.Contains(v.Health(), "VolumeDamaged") })
			v.Unmount()
			requireWhole(t, v)
		})
	}
}

func TestThinPoolRunsOut(t *testing.T) {
	lab.Run(t, "data", lab.LVM, func(t *testing.T) {
		pool := rig.ThinLVM.NewPool(t, 16*mib).With("overcommit=10")
		pool.Run(t, "lvchange", "--errorwhenfull", "y", pool.Group+"/"+rig.ThinPool)
		d := rig.Start(t, pool)
		v, greedy := withData(t, d, rig.Block), d.Create(rig.Block, 32*mib).Mount()
		device := rig.Must(os.OpenFile(greedy.Target, os.O_WRONLY|os.O_SYNC, 0))(t)
		_, err := device.Write(bytes.Repeat([]byte{1}, int(20*mib)))
		require.Error(t, err)
		require.NoError(t, device.Close())

		require.Contains(t, v.Health(), "data is 100% full")
		rig.RequireCode(t, expandError(v), codes.OutOfRange, "data is 100% full")
		greedy.Unmount()
		require.NoError(t, greedy.Delete())
		requireWhole(t, v)
	})
	if testing.Short() {
		return
	}
	lab.Run(t, "metadata", lab.LVM, func(t *testing.T) {
		dir := rig.Dir(t)
		pool := rig.ThinLVM.Group(dir, "hr-metadata"+filepath.Base(dir), rig.Disk(t, dir, 256*mib))
		pool.Run(t, "vgcreate", "--physicalextentsize", "1m", pool.Group, pool.Devices[0])
		pool.Run(t, "lvcreate", "--type", "thin-pool", "--size", "128m", "--poolmetadatasize", "2m", "--poolmetadataspare", "n", "--name", rig.ThinPool, pool.Group)
		d := rig.Start(t, pool)
		v := withData(t, d, rig.Block)
		// Each thin device takes a block of metadata.
		mapped := strings.ReplaceAll(pool.Group, "-", "--") + "-" + rig.ThinPool + "-tpool"
		for id := 1000; v.Health() == ""; id++ {
			rig.Run(t, "dmsetup", "message", mapped, "0", fmt.Sprint("create_thin ", id))
		}
		require.Contains(t, v.Health(), "metadata is 90% full")
		rig.RequireCode(t, d.Plan(rig.Block, mib).Create(), codes.ResourceExhausted, "--poolmetadatasize")
		rig.RequireCode(t, expandError(v), codes.OutOfRange, "--poolmetadatasize")
		pool.Run(t, "lvextend", "--poolmetadatasize", "8m", pool.Group+"/"+rig.ThinPool)
		require.NoError(t, expandError(v))
		requireWhole(t, v)
	})
}

// badDisk is a pool on a mapping that can be made to fail or to hang.
type badDisk struct {
	*rig.Pool
	t           *testing.T
	name, table string
}

func newBadDisk(t *testing.T, kind rig.Kind) badDisk {
	t.Helper()
	dir, bytes := rig.Dir(t), kind.DiskSize(2*gib)
	// The offset keeps LVM from finding its label on the healthy device beneath.
	disk := badDisk{t: t, name: "bad-" + filepath.Base(dir), table: fmt.Sprint("0 ", bytes/512, " linear ", rig.Disk(t, dir, bytes+mib), " 2048")}
	rig.Run(t, "dmsetup", "create", disk.name, "--table", disk.table)
	if kind.LVM {
		disk.Pool = kind.Group(dir, disk.name+"-group", "/dev/mapper/"+disk.name)
		disk.Make(t, 2*gib)
		return disk
	}
	rig.Run(t, "mkfs.xfs", "-q", "/dev/mapper/"+disk.name)
	rig.Run(t, "mount", "-o", "X-mount.mkdir", "/dev/mapper/"+disk.name, dir+"/mount")
	disk.Pool = kind.LoopPool(dir+"/mount", "reserve=0")
	return disk
}

func (b badDisk) hang() { rig.Run(b.t, "dmsetup", "suspend", "--nolockfs", b.name) }

func (b badDisk) resumeAs(table string) {
	rig.Run(b.t, "dmsetup", "load", b.name, "--table", table)
	rig.Run(b.t, "dmsetup", "resume", "--nolockfs", b.name)
}

func TestDiskGivesErrors(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM} {
		lab.Run(t, kind.Name, lab.Disposable, func(t *testing.T) {
			disk := newBadDisk(t, kind)
			d := rig.Start(t, disk.Pool)
			v, idle := withData(t, d, rig.XFS), d.Create(rig.Block, 4*mib)
			disk.resumeAs(strings.Join(strings.Fields(disk.table)[:2], " ") + " error")

			require.Error(t, expandError(v))
			require.Error(t, d.Plan(rig.Block, mib).Create())
			require.Error(t, idle.Delete(), "a volume out of reach must not count as deleted")
			require.Contains(t, v.Health(), "INACCESSIBLE PoolUnavailable")
			// Its pod must be able to end.
			v.Unmount()

			d.Kill()
			disk.resumeAs(disk.table)
			if !kind.LVM {
				require.NoError(t, unix.Unmount(disk.Dir, 0))
				rig.Run(t, "mount", "/dev/mapper/"+disk.name, disk.Dir)
			}
			d.Start()
			require.NoError(t, expandError(v))
			requireWhole(t, v)
			idle.Mount()
		})
	}
}

// Each call here would wait for good if it waited at all, so no timing is needed.
func TestHungDiskDelaysNothingElse(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM} {
		lab.Run(t, kind.Name, lab.Disposable, func(t *testing.T) {
			disk := newBadDisk(t, kind)
			d := rig.Start(t, disk.Pool, "--pool", "name=loop,"+rig.ThickLoop.NewPool(t, gib).Settings, "--pool", "name=lvm,"+rig.ThickLVM.NewPool(t, gib).Settings)
			v, neighbour, doomed := withData(t, d, rig.XFS), withData(t, d, rig.Ext4), d.Create(rig.Block, 4*mib)
			disk.hang()
			// A driver that waits for the disk cannot be killed.
			defer disk.resumeAs(disk.table)
			grow := func() (err error) {
				// The look below may have the volume's lock.
				for err = expandError(v); status.Code(err) == codes.Aborted; {
					err = expandError(v)
				}
				return err
			}
			stuck := make(chan error, 3)
			for _, call := range []func() error{grow, doomed.Delete, d.Plan(rig.Block, mib).Create} {
				go func() { stuck <- call() }()
			}
			rig.Eventually(t, "the growth has begun", func() bool { return v.PublishAt(v.Target, false) != nil })

			for _, pool := range []string{"loop", "lvm"} {
				other := d.Plan(rig.Ext4, 16*mib)
				other.Parameters = map[string]string{"pool": pool}
				move(t, other, absent, published)
				other.Grow(32 * mib)
				rig.Must(other.Stats())(t)
				d.Capacity(pool)
				move(t, other, published, absent)
			}
			rig.Must(neighbour.Stats())(t)
			require.Empty(t, stuck)

			disk.resumeAs(disk.table)
			for range cap(stuck) {
				require.NoError(t, <-stuck)
			}
			requireWhole(t, v)
		})
	}
}
