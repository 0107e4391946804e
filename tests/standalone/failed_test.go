package standalone

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// shutDown stops ext4 or xfs as a failing disk would.
func shutDown(t *testing.T, path string) {
	t.Helper()
	const shutdown, flushJournal = 0x8004587d, 1
	root := rig.Must(os.Open(path))(t)
	defer root.Close()
	require.NoError(t, sys.Ioctl(root, shutdown, new(uint32(flushJournal))))
}

// linger keeps a filesystem mounted out of sight, as another mount namespace does.
func linger(t *testing.T, path string) (end func()) {
	t.Helper()
	mount := os.NewFile(uintptr(rig.Must(unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC))(t)), path)
	end = func() { _ = mount.Close() }
	t.Cleanup(end)
	return end
}

func onEachFilesystem(t *testing.T, body func(t *testing.T, v *rig.Volume)) {
	t.Helper()
	for _, filesystem := range filesystems {
		lab.Run(t, filesystem, 0, func(t *testing.T) {
			t.Parallel()
			v := rig.Start(t, rig.ThickLoop.NewPool(t, gib)).Create(filesystem, 300*mib).Mount()
			rig.WriteRecords(t, v.DataPath(), 8)
			body(t, v)
		})
	}
}

func TestNoPodGetsAFilesystemThatHasShutDown(t *testing.T) {
	onEachFilesystem(t, func(t *testing.T, v *rig.Volume) {
		for _, next := range []func() error{v.Publish, v.Stage} {
			shutDown(t, v.Target)
			require.Contains(t, v.Health(), "VolumeDamaged")
			rig.RequireCode(t, v.PublishAt(v.Target+"2", false), codes.FailedPrecondition, "shut down", "stop the pods")
			require.NoError(t, v.Unpublish())
			require.NoError(t, next())
			rig.RequireRecords(t, filepath.Join(v.Staging, "data"), 8)
			rig.WriteRecords(t, v.Mount().DataPath(), 8)
			require.Empty(t, v.Health())
		}
	})
}

func TestStageJoinsALingeringMountOnlyIfThatIsRight(t *testing.T) {
	onEachFilesystem(t, func(t *testing.T, v *rig.Volume) {
		end := linger(t, v.Staging)
		v.Unmount()
		v.Capability = rig.Capability(v.Content, "sync")
		rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "would keep the options", "/proc/*/mountinfo")
		v.Capability = rig.Capability(v.Content, "noatime")
		rig.WriteRecords(t, v.Mount().DataPath(), 16)

		shutDown(t, v.Target)
		require.NoError(t, v.Unpublish())
		rig.RequireCode(t, v.Publish(), codes.FailedPrecondition, "shut down", "/proc/*/mountinfo")
		rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "shut down")
		end()
		require.NoError(t, v.Publish())
		rig.RequireRecords(t, v.DataPath(), 16)
		rig.WriteRecords(t, v.DataPath(), 24)
	})
}

func TestBlockVolumeWhoseDeviceWentAway(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM} {
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) {
			d := rig.Start(t, kind.NewPool(t, 64*mib))
			v := d.Create(rig.Block, 4*mib).Mount()
			rig.WriteRecords(t, v.Target, 8)
			takeAway := func() {
				if kind.LVM {
					d.Pool.Run(t, "lvchange", "--activate", "n", v.Path())
				} else {
					rig.Run(t, "losetup", "--detach", "/dev"+mountAt(t, v.Target).Root)
				}
			}
			takeAway()
			// On LVM, this one gets the device's number.
			other := d.Create(rig.Block, 4*mib)
			require.NoError(t, v.Unpublish())
			require.NoError(t, v.Publish())
			rig.RequireRecords(t, v.Target, 8)

			takeAway()
			rig.RequireCode(t, v.Delete(), codes.FailedPrecondition)
			v.Unmount()
			d.RequireNothingHeld()
			rig.RequireRecords(t, v.Mount().Target, 8)
			v.Unmount()

			require.NoError(t, other.Delete())
			other.Unmount()
			other.ID = "not ours"
			other.Unmount()
		})
	}
}

func TestFrozenFilesystemGrowsAfterTheThaw(t *testing.T) {
	for _, kind := range rig.Kinds {
		for _, filesystem := range filesystems {
			if !testing.Short() || kind == rig.ThickLoop {
				lab.Run(t, kind.Name+"/"+filesystem, kind.Need(filesystem), func(t *testing.T) { growWhileFrozen(t, kind, filesystem) })
			}
		}
	}
}

func growWhileFrozen(t *testing.T, kind rig.Kind, filesystem string) {
	d := rig.Start(t, kind.NewPool(t, 2*gib))
	v := d.Create(filesystem, 300*mib).Mount()
	rig.WriteRecords(t, v.DataPath(), 8)
	before := v.Seen()
	freezeAndAsk := func() {
		rig.Run(t, "fsfreeze", "--freeze", v.Target)
		v.Size += 300 * mib
		_, err := v.Expand(v.Size)
		rig.RequireCode(t, err, codes.Aborted, "frozen", "thawed")
	}
	freezeAndAsk()
	require.Equal(t, before, v.Seen())
	rig.Run(t, "fsfreeze", "--unfreeze", v.Target)
	rig.Eventually(t, "it has grown with no further call", func() bool { return v.Seen() > before+200*mib })
	rig.Eventually(t, "the call succeeds", func() bool { _, err := v.Expand(v.Size); return err == nil })

	freezeAndAsk()
	d.Restart()
	v.Unmount()
	v.Mount().RequireSeen()
	rig.RequireRecords(t, v.DataPath(), 8)
}

func TestXFSWithoutItsReserveIsNotTakenForFrozen(t *testing.T) {
	onLoop(t, []string{rig.XFS}, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Create(content, 300*mib).Mount()
		rig.Run(t, "xfs_io", "-x", "-c", "resblks 0", v.Target)
		v.Grow(600 * mib)
		v.RequireSeen()
	})
}
