package standalone

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// fillAndDelete leaves enough dead blocks in a volume for a copy to ask which are free.
func fillAndDelete(t *testing.T, v *rig.Volume) {
	t.Helper()
	rig.WriteRecords(t, v.Target+"/old", 200<<8)
	require.NoError(t, os.Remove(v.Target+"/old"))
}

// freeLiveBlocks changes the map of a filesystem at rest, so that it calls the blocks of the file "data" free.
func freeLiveBlocks(t *testing.T, v *rig.Volume) {
	t.Helper()
	if v.Content == rig.Ext4 {
		blocks := strings.Fields(rig.Run(t, "sh", "-c", `debugfs -R "blocks data" "$0" 2>/dev/null`, v.Path()))
		rig.Run(t, "debugfs", "-w", "-R", fmt.Sprint("freeb ", blocks[0], " ", len(blocks)), v.Path())
		return
	}
	var start, end int64
	extent := rig.Run(t, "xfs_db", "-r", "-c", "path /data", "-c", "bmap", v.Path())
	rig.Must(fmt.Sscanf(extent, "data offset 0 startblock %d", &start))(t)
	last := strings.Fields(rig.Run(t, "xfs_db", "-r", "-c", "agf 0", "-c", "addr bnoroot", "-c", "print numrecs", v.Path()))[2]
	record := "recs[" + last + "]"
	rig.Must(fmt.Sscanf(rig.Run(t, "xfs_db", "-r", "-c", "agf 0", "-c", "print length", v.Path()), "length = %d", &end))(t)
	rig.Run(t, "xfs_db", "-x", "-c", "agf 0", "-c", "addr bnoroot",
		"-c", fmt.Sprint("write -d ", record, ".startblock ", start), "-c", fmt.Sprint("write -d ", record, ".blockcount ", end-start), v.Path())
}

func TestCopyOfAFilesystemWithAWrongMapHasEveryFile(t *testing.T) {
	for _, c := range []struct {
		filesystem string
		kind       rig.Kind
		recorded   bool
	}{
		{rig.Ext4, rig.FreezeLoop, true}, {rig.Ext4, rig.FreezeLoop, false}, {rig.Ext4, rig.ReflinkLoop, false},
		{rig.XFS, rig.FreezeLoop, false}, {rig.XFS, rig.ReflinkLoop, false},
	} {
		lab.Run(t, fmt.Sprint(c.kind.Name, "/", c.filesystem, "/recorded=", c.recorded), 0, func(t *testing.T) {
			t.Parallel()
			d := rig.Start(t, c.kind.NewPool(t, 4*gib))
			source := d.Create(c.filesystem, 400*mib).Mount()
			const count = 2000
			rig.WriteRecords(t, source.DataPath(), count)
			fillAndDelete(t, source)
			source.Unmount()
			freeLiveBlocks(t, source)
			snapshots := []*rig.Snapshot{source.Snapshot()}
			if source.Mount(); c.recorded {
				device := rig.Run(t, "findmnt", "--noheadings", "--output=SOURCE", source.Target)
				require.NoError(t, os.WriteFile("/sys/fs/ext4/"+strings.TrimPrefix(device, "/dev/")+"/trigger_fs_error", []byte("test"), 0))
			}
			for _, snapshot := range append(snapshots, source.Snapshot()) {
				point := rig.Dir(t)
				rig.Run(t, "mount", "-o", "ro,"+map[string]string{rig.Ext4: "noload", rig.XFS: "nouuid,norecovery"}[c.filesystem], d.Pool.PathOf(snapshot.ID), point)
				rig.RequireRecords(t, point+"/data", count)
				rig.Run(t, "umount", point)
			}
		})
	}
}

func TestCopyHasTheWritesOfAnotherMountNamespace(t *testing.T) {
	for _, filesystem := range filesystems {
		lab.Run(t, filesystem, 0, func(t *testing.T) {
			t.Parallel()
			d := rig.Start(t, rig.ReflinkLoop.NewPool(t, 2*gib))
			source := d.Create(filesystem, 300*mib).Mount()
			holder := exec.CommandContext(t.Context(), "unshare", "--mount", "sleep", "600")
			require.NoError(t, holder.Start())
			t.Cleanup(func() { _ = holder.Wait() })
			rig.Eventually(t, "the holder has its namespace", func() bool {
				name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", holder.Process.Pid))
				return string(name) == "sleep\n"
			})
			for _, copyIt := range []func() *rig.Volume{
				func() *rig.Volume { return source.Snapshot().PlanRestore(300 * mib) },
				func() *rig.Volume { return source.PlanClone(300 * mib) },
			} {
				source.Unmount()
				words := source.PlanSnapshot().Name
				require.NoError(t, os.WriteFile(fmt.Sprintf("/proc/%d/root%s/data", holder.Process.Pid, source.Staging), []byte(words), 0o600))
				require.Equal(t, words, string(rig.Must(os.ReadFile(copyIt().Made().Mount().DataPath()))(t)))
			}
		})
	}
}

func TestFilesystemThatHasShutDownIsSnapshottedWhileStaged(t *testing.T) {
	for _, kind := range rig.CopyKinds {
		for _, filesystem := range filesystems {
			if testing.Short() && kind.LVM {
				continue
			}
			lab.Run(t, kind.Name+"/"+filesystem, kind.Need(), func(t *testing.T) {
				t.Parallel()
				source := rig.Start(t, kind.NewPool(t, 2*gib)).Create(filesystem, 300*mib).Mount()
				rig.WriteRecords(t, source.DataPath(), 100)
				rig.Run(t, "xfs_io", "-x", "-c", "shutdown", source.Target)
				requireCopy(t, source.Snapshot().PlanRestore(300*mib), 100)
				requireCopy(t, source.PlanClone(300*mib), 100)
			})
		}
	}
}

func TestFilesystemThatDoesNotMountIsCopiedAsItIs(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.FreezeLoop.NewPool(t, gib))
		source := d.Create(rig.Ext4, 16*mib)
		rig.WriteRecords(t, source.Path(), 1)
		require.Equal(t, digest(t, source.Path()), digest(t, source.Snapshot().PlanRestore(16*mib).Made().Path()))
	})
}

// poolWithSectors returns a pool on a disk with sectors of that size.
func poolWithSectors(t *testing.T, kind rig.Kind, sector int) *rig.Pool {
	t.Helper()
	dir := rig.Dir(t)
	disk := rig.Disk(t, dir, kind.DiskSize(512*mib))
	rig.Run(t, "losetup", "--sector-size", fmt.Sprint(sector), disk)
	if !kind.LVM {
		rig.Run(t, "mkfs.ext4", "-q", disk)
		rig.Run(t, "mount", "-o", "X-mount.mkdir", disk, dir+"/mount")
		return kind.LoopPool(dir+"/mount", "reserve=0")
	}
	pool := kind.Group(dir, "hr-test"+filepath.Base(dir), disk)
	pool.Make(t, 512*mib)
	return pool
}

func TestBlockVolumeKeepsItsSectorsOrIsRefused(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM, rig.ThinLVM} {
		if testing.Short() && kind.Thin {
			continue
		}
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) {
			t.Parallel()
			large := poolWithSectors(t, kind, 4096)
			d := rig.Start(t, poolWithSectors(t, rig.ThickLoop, 512), "--pool", "name=large,"+large.Settings)
			source := d.Create(rig.Block, 8*mib).Mount()
			require.Equal(t, "512", rig.Run(t, "blockdev", "--getss", source.Target))
			rig.WriteRecords(t, source.Target, 10)
			source.Unmount()
			clone := source.PlanClone(8 * mib).In("large")
			if kind.LVM {
				rig.RequireCode(t, clone.Create(), codes.InvalidArgument, "sectors of 512 bytes", "has sectors of 4096")
				return
			}
			require.Equal(t, "512", rig.Run(t, "blockdev", "--getss", clone.Made().Mount().Target))
			rig.RequireRecords(t, clone.Target, 10)
			clone.Unmount()
		})
	}
}
