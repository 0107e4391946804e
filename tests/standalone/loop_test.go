package standalone

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func attribute(t *testing.T, device, name string) string {
	t.Helper()
	return rig.Run(t, "cat", filepath.Join("/sys/block", filepath.Base(device), name))
}

func TestLoopDeviceIsFreshDirectAndWriteBack(t *testing.T) {
	// Spoiling a free loop device would reach whoever takes it next.
	lab.Run(t, "xfs", lab.Disposable, func(t *testing.T) {
		d := rig.Start(t, rig.ThickLoop.NewPool(t, gib))
		spoiled := rig.Run(t, "losetup", "--find")
		require.NoError(t, os.WriteFile("/sys/block/"+filepath.Base(spoiled)+"/queue/write_cache", []byte("write through"), 0))

		v := d.Create(rig.XFS, 300*mib).Mount()
		device := mountAt(t, v.Staging).Source
		require.NotEqual(t, spoiled, device)
		require.Equal(t, "write back", attribute(t, device, "queue/write_cache"))
		require.Equal(t, "1", attribute(t, device, "loop/dio"))
		require.Equal(t, "512", attribute(t, device, "queue/logical_block_size"))
		v.Unmount()
		require.NoDirExists(t, "/sys/block/"+filepath.Base(device), "its settings would reach the next user")
	})
}

func TestAttachedImageHasNoCachedPages(t *testing.T) {
	lab.Run(t, "ext4", 0, func(t *testing.T) {
		v := rig.Start(t, rig.FreezeLoop.NewPool(t, gib)).Create(rig.Ext4, 64*mib)
		cached := func() string { return rig.Run(t, "fincore", "--noheadings", "--output", "PAGES", v.Path()) }
		require.NotEqual(t, "0", cached(), "mkfs has left none, so this shows nothing")
		v.Mount()
		require.Equal(t, "0", cached(), "they would slow every write")
	})
}

func TestSectorSizeFollowsTheVolumeToAnotherDisk(t *testing.T) {
	lab.Run(t, "block", 0, func(t *testing.T) {
		dir := rig.Dir(t)
		disk, large := rig.Disk(t, dir, gib), filepath.Join(dir, "4k")
		rig.Run(t, "losetup", "--sector-size", "4096", disk)
		rig.Run(t, "mkfs.ext4", "-q", disk)
		rig.Run(t, "mount", "-o", "X-mount.mkdir", disk, large)
		d := rig.Start(t, rig.ThickLoop.LoopPool(large, "reserve=0"))
		v := d.Create(rig.Block, 8*mib).Mount()
		require.Equal(t, "4096", rig.Run(t, "blockdev", "--getss", v.Target))
		rig.WriteRecords(t, v.Target, 8)
		v.Unmount()
		d.Kill()

		// The copy is sparse, and the node has another name.
		moved := rig.ThickLoop.LoopPool(rig.Dir(t))
		rig.Run(t, "cp", "-a", "--sparse=always", large+"/.", moved.Dir)
		other := rig.Start(t, moved, "--node-id", "node-b").Plan(rig.Block, 0)
		other.ID = v.ID
		rig.RequireRecords(t, other.Mount().Target, 8)
		require.Equal(t, "4096", rig.Run(t, "blockdev", "--getss", other.Target))
		require.GreaterOrEqual(t, allocated(t, other.Path()), 8*mib)
	})
}

func TestImageThatSomeoneAttachedIsNotAttachedTwice(t *testing.T) {
	onLoop(t, []string{rig.XFS}, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Create(content, 300*mib)
		byHand, err := lab.AttachDisk(v.Path())
		require.NoError(t, err)
		rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "losetup -d "+byHand)
		rig.RequireCode(t, v.Delete(), codes.FailedPrecondition, byHand)
		require.Equal(t, 1, devicesUnder(t, d.Pool.Dir))
		require.NoError(t, lab.Release(d.Pool.Dir))

		backup, err := os.Open(v.Path())
		require.NoError(t, err)
		defer backup.Close()
		v.Mount()
	})
}

func TestDevWithoutNewNodes(t *testing.T) {
	lab.Run(t, "xfs", 0, func(t *testing.T) {
		d := rig.NewDriver(t, rig.ThickLoop.NewPool(t, gib))
		const asInAContainer = `mount -t tmpfs tmpfs /dev && mknod /dev/loop-control c 10 237 && mknod /dev/null c 1 3 && exec "$@"`
		d.Binary, d.Args = "unshare", append([]string{"--mount", "sh", "-c", asInAContainer, "sh", d.Binary}, d.Args...)
		v := d.Start().Create(rig.XFS, 300*mib)
		v.Grow(400 * mib)
		require.Equal(t, 400*mib, v.SuperblockSize())
	})
}

func TestRacingCallsNeverOvercommit(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThinLoop} {
		lab.Run(t, kind.Name, 0, func(t *testing.T) {
			d := rig.Start(t, kind.NewPool(t, 160*mib).With("growth-reserve=0"))
			var group errgroup.Group
			for range 24 {
				group.Go(func() error {
					v := d.Plan(rig.Ext4, 16*mib)
					if err := v.Create(); status.Code(err) == codes.ResourceExhausted {
						return nil
					}
					return v.Stage()
				})
			}
			require.NoError(t, group.Wait())
			require.Len(t, d.Pool.Stored(t), 10)
			require.Equal(t, 10, devicesUnder(t, d.Pool.Dir))
		})
	}
}

func TestPoolsOnOneFilesystemLeaveItsReserve(t *testing.T) {
	for _, host := range []string{rig.Ext4, rig.XFS, "btrfs"} {
		lab.Run(t, host, 0, func(t *testing.T) {
			dir := rig.HostFilesystem(t, host, 4*gib)
			thin, thick := filepath.Join(dir, "thin"), filepath.Join(dir, "thick")
			rig.Run(t, "mkdir", thin, thick)
			d := rig.Start(t, rig.ThinLoop.LoopPool(thin, "growth-reserve=0"), "--pool", "name=Thick, type=LOOP, growth-reserve=0, dir="+thick)
			available := int64(rig.Statfs(t, dir).Bavail) * 4096
			require.InDelta(t, available-gib, d.Capacity("default"), float64(8*mib), "the reserve is 1Gi")

			d.Create(rig.Block, 2*gib)
			room := d.Capacity("thick")
			require.InDelta(t, available-3*gib, room, float64(8*mib), "the thin pool's promise counts")
			v := d.Plan(rig.Block, room+16*mib)
			v.Parameters = map[string]string{"pool": " THICK "}
			rig.RequireCode(t, v.Create(), codes.ResourceExhausted, "must stay free")
			v.Size = room
			require.NoError(t, v.Create())
			require.Less(t, d.Capacity("default"), 8*mib)
			if host == "btrfs" {
				require.Contains(t, rig.Run(t, "lsattr", "-l", rig.ThickLoop.LoopPool(thick).PathOf(v.ID)), "No_COW")
			}
			v.Parameters = nil
			rig.RequireCode(t, v.Create(), codes.AlreadyExists, `pool "thick"`)
		})
	}
}

func TestOvercommitTakesARatio(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThinLoop, rig.ThinLVM} {
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) {
			d := rig.Start(t, kind.NewPool(t, 100*mib).With("overcommit=2,growth-reserve=0"))
			d.Create(rig.Block, 200*mib)
			rig.RequireCode(t, d.Plan(rig.Block, 1).Create(), codes.ResourceExhausted, "full")
		})
	}
}
