package standalone

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func onDisk(t *testing.T, path string) int64 {
	t.Helper()
	var stat unix.Stat_t
	require.NoError(t, unix.Stat(path, &stat))
	return stat.Blocks * 512
}

func available(t *testing.T, dir string) int64 {
	t.Helper()
	stat := rig.Statfs(t, dir)
	return int64(stat.Bavail) * stat.Frsize
}

func awaitOwnBlocks(t *testing.T, image string) {
	t.Helper()
	rig.Eventually(t, "the snapshot has its own blocks", func() bool { return unix.Access(filepath.Dir(image)+"/shared", unix.F_OK) != nil })
	require.NotContains(t, rig.Run(t, "filefrag", "-v", image), "shared")
}

func writeWhole(t *testing.T, v *rig.Volume, with byte) {
	t.Helper()
	file := rig.Must(os.OpenFile(v.Target, os.O_WRONLY, 0))(t)
	_, err := file.Write(bytes.Repeat([]byte{with}, int(v.Size)))
	require.NoError(t, errors.Join(err, file.Sync(), file.Close()))
}

// takeAllSpace is another program, which leaves the filesystem only what it needs for its own records.
func takeAllSpace(t *testing.T, dir string) {
	t.Helper()
	rig.Run(t, "sync", "--file-system", dir)
	rig.Run(t, "fallocate", "--length", fmt.Sprint(available(t, dir)-8*mib), dir+"/other")
}

func TestCopyLeavesAnOvercommittedPoolItsReserve(t *testing.T) {
	for _, host := range []string{rig.Ext4, rig.XFS} {
		lab.Run(t, host, 0, func(t *testing.T) {
			t.Parallel()
			dir := rig.HostFilesystem(t, host, 512*mib)
			d := rig.Start(t, rig.ThinLoop.LoopPool(dir, "overcommit=3,reserve=25%,growth-reserve=0"))
			source, other := d.Create(rig.Block, 256*mib).Mount(), d.Create(rig.Block, 64*mib).Mount()
			rig.WriteRecords(t, source.Target, 240<<8)
			for _, copyIt := range []func() error{source.PlanSnapshot().Finish, source.PlanClone(source.Size).Create} {
				rig.RequireCode(t, copyIt(), codes.ResourceExhausted, "can really spare only")
				require.Greater(t, available(t, dir), 128*mib)
			}
			writeWhole(t, other, 1)
			require.Len(t, d.Pool.Stored(t), 2)
			require.NoError(t, d.Create(rig.Block, 64*mib).PlanSnapshot().Finish(), "one with little data still fits")
		})
	}
	lab.Run(t, rig.ThinLVM.Name, lab.LVM, func(t *testing.T) {
		d := rig.Start(t, rig.ThinLoop.NewPool(t, gib), "--pool", "name=small,overcommit=3,"+rig.ThinLVM.NewPool(t, 32*mib).Settings)
		source := d.Create(rig.Block, 40*mib)
		rig.WriteRecords(t, source.Path(), 40<<8)
		rig.RequireCode(t, source.PlanClone(source.Size).In("small").Create(), codes.ResourceExhausted, "can really spare only")
	})
}

func TestThickVolumeKeepsItsSpaceBesideItsSnapshot(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickOnXFS, rig.ThickOnBtrfs} {
		lab.Run(t, kind.Name, 0, func(t *testing.T) {
			t.Parallel()
			dir := rig.HostFilesystem(t, kind.Host, gib)
			d := rig.Start(t, kind.LoopPool(dir, "reserve=32Mi"))
			source := d.Create(rig.Block, 128*mib).Mount()
			rig.WriteRecords(t, source.Target, 128<<8)
			snapshot := source.Snapshot()
			takeAllSpace(t, dir)
			writeWhole(t, source, 1)
			rig.RequireRecords(t, d.Pool.PathOf(snapshot.ID), 128<<8)
		})
	}
}

// A copy of a pool's directory shares its blocks with the original, and on btrfs is also copied on write.
func TestThickPoolThatWasCopiedIntoPlaceIsThick(t *testing.T) {
	for _, c := range []struct {
		kind    rig.Kind
		reflink string
	}{{rig.ThickOnXFS, "always"}, {rig.ThickOnBtrfs, "never"}} {
		lab.Run(t, c.kind.Name, 0, func(t *testing.T) {
			t.Parallel()
			host := rig.HostFilesystem(t, c.kind.Host, gib)
			require.NoError(t, os.Mkdir(host+"/pool", 0o700))
			d := rig.Start(t, c.kind.LoopPool(host+"/pool", "reserve=32Mi"))
			old := d.Create(rig.Block, 64*mib)
			rig.WriteRecords(t, old.Path(), 64<<8)
			d.Kill()
			require.NoError(t, os.Rename(host+"/pool", host+"/backup"))
			rig.Run(t, "cp", "--recursive", "--reflink="+c.reflink, host+"/backup", host+"/pool")
			fresh := d.Start().Create(rig.Block, 64*mib).Mount()
			rig.RequireRecords(t, old.Mount().Target, 64<<8)
			writeWhole(t, fresh, 1)
			takeAllSpace(t, host)
			writeWhole(t, old, 2)
			writeWhole(t, fresh, 2)
		})
	}
}

func TestFreeBlocksAreNotCopied(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThinFreezeLoop, rig.ReflinkLoop} {
		for _, filesystem := range filesystems {
			lab.Run(t, kind.Name+"/"+filesystem, 0, func(t *testing.T) {
				t.Parallel()
				d := rig.Start(t, kind.NewPool(t, 5*gib))
				source := d.Create(filesystem, gib).Mount()
				rig.WriteRecords(t, source.DataPath(), 1000)
				fillAndDelete(t, source)
				live, image := source.PlanClone(gib).Made(), d.Pool.PathOf(source.Snapshot().ID)
				awaitOwnBlocks(t, image)
				require.Less(t, onDisk(t, image), 100*mib)
				source.Unmount()
				for _, clone := range []*rig.Volume{live, source.PlanClone(gib).Made()} {
					require.Less(t, onDisk(t, clone.Path()), 100*mib)
					clone.Fsck()
					rig.RequireRecords(t, clone.Mount().DataPath(), 1000)
				}
			})
		}
	}
}

func TestScatteredBlocksStayAsThinInACopy(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThinFreezeLoop, rig.ReflinkLoop, {Name: "thin-loop-on-btrfs", Thin: true, Host: rig.Btrfs}} {
		lab.Run(t, kind.Name, 0, func(t *testing.T) {
			t.Parallel()
			d := rig.Start(t, kind.NewPool(t, gib))
			source := d.Create(rig.Block, 64*mib)
			file := rig.Must(os.OpenFile(source.Path(), os.O_WRONLY, 0))(t)
			for offset := int64(0); offset < source.Size; offset += 64 * size.KiB {
				rig.Must(file.WriteAt([]byte("headroom"), offset))(t)
			}
			require.NoError(t, errors.Join(file.Sync(), file.Close()))
			for _, image := range []string{d.Pool.PathOf(source.Snapshot().ID), source.PlanClone(source.Size).Made().Path()} {
				awaitOwnBlocks(t, image)
				require.Less(t, onDisk(t, image), 6*mib)
				require.Equal(t, digest(t, source.Path()), digest(t, image))
			}
		})
	}
}

func TestStoppedVolumeIsCopiedWithNoSpaceFromItsPool(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ReflinkLoop.NewPool(t, gib), "--pool", "name=other,"+rig.ThinLoop.NewPool(t, gib).Settings)
		source := d.Create(rig.Block, 8*mib)
		before := rig.Must(os.Stat(d.Pool.Dir + "/volumes"))(t).ModTime()
		source.PlanClone(8 * mib).In("other").Made()
		require.Equal(t, before, rig.Must(os.Stat(d.Pool.Dir+"/volumes"))(t).ModTime(), "something was made in the source's pool")
	})
}

func TestDeletedVolumesSpaceIsBackAtOnce(t *testing.T) {
	for _, host := range []string{rig.XFS, rig.Btrfs} {
		for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThinLoop} {
			lab.Run(t, kind.Name+" on "+host, 0, func(t *testing.T) {
				t.Parallel()
				d := rig.Start(t, kind.LoopPool(rig.HostFilesystem(t, host, 512*mib), "reserve=32Mi,growth-reserve=0"))
				all := d.Capacity("default") - 16*mib
				for range 5 {
					v := d.Create(rig.Block, all)
					rig.WriteRecords(t, v.Path(), 40<<8)
					require.NoError(t, v.Delete())
				}
			})
		}
	}
}

func TestPoolsOnOneFilesystemNeverPromiseTheSameSpace(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		host := rig.HostFilesystem(t, rig.Ext4, 256*mib)
		var flags []string
		for i := range 4 {
			dir := fmt.Sprint(host, "/", i)
			require.NoError(t, os.Mkdir(dir, 0o700))
			flags = append(flags, "--pool", fmt.Sprintf("name=pool%d,type=loop,thin=true,reserve=0,growth-reserve=0,dir=%s", i, dir))
		}
		d := rig.Start(t, nil, flags...)
		for range 20 {
			var (
				volumes  [4]*rig.Volume
				creating sync.WaitGroup
			)
			for i := range volumes {
				volumes[i] = d.Plan(rig.Block, 150*mib).In(fmt.Sprint("pool", i))
				creating.Go(func() { _ = volumes[i].Create() })
			}
			creating.Wait()
			made := 0
			for _, v := range volumes {
				if v.ID != "" {
					made++
					require.NoError(t, v.Delete())
				}
			}
			require.Equal(t, 1, made)
		}
	})
}

func TestEachPageOfSnapshotsReadsOnlyItsOwn(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ThinFreezeLoop.NewPool(t, gib))
		source, want := d.Create(rig.Block, mib), map[string]bool{}
		for range 9 {
			want[source.Snapshot().ID] = true
		}
		// Listing a directory sets its time of access, if that is older than its last change.
		volumes := d.Pool.Dir + "/volumes"
		wasListed := func() bool {
			var stat unix.Stat_t
			require.NoError(t, unix.Stat(volumes, &stat))
			require.NoError(t, unix.UtimesNano(volumes, []unix.Timespec{{}, stat.Mtim}))
			return stat.Atim.Sec != 0
		}
		wasListed()
		var listings []string
		for request := (&csi.ListSnapshotsRequest{MaxEntries: 2}); ; {
			page := rig.Must(d.ListSnapshots(t.Context(), request))(t)
			if wasListed() {
				listings = append(listings, "for "+request.GetStartingToken())
			}
			for _, entry := range page.GetEntries() {
				require.Contains(t, want, entry.GetSnapshot().GetSnapshotId())
				delete(want, entry.GetSnapshot().GetSnapshotId())
			}
			if request.StartingToken = page.GetNextToken(); request.GetStartingToken() == "" {
				break
			}
		}
		require.Empty(t, want)
		require.Equal(t, "for ", strings.Join(listings, ", "))
	})
}
