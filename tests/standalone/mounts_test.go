package standalone

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

var xfsAndBlock = []string{rig.XFS, rig.Block}

func TestRepeatedCallsChangeNothing(t *testing.T) {
	onLoop(t, xfsAndBlock, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Create(content, 300*mib).Mount()
		rig.WriteRecords(t, v.DataPath(), 8)
		staged, published := mountAt(t, v.Staging), mountAt(t, v.Target)
		for _, between := range []func(){func() {}, d.Restart, func() {
			d.Kill()
			require.NoError(t, os.RemoveAll(d.StateDir()))
			d.Start()
		}} {
			between()
			require.NoError(t, v.Create())
			v.Mount()
			require.Equal(t, staged, mountAt(t, v.Staging))
			require.Equal(t, published, mountAt(t, v.Target))
			require.Equal(t, 1, devicesUnder(t, d.Pool.Dir))
			rig.RequireCode(t, v.PublishAt(v.Target, true), codes.AlreadyExists)
		}
		rig.RequireRecords(t, v.DataPath(), 8)
		for range 2 {
			v.Unmount()
			require.NoFileExists(t, v.Target)
			require.NoDirExists(t, v.Target)
		}
		d.RequireNothingHeld()
	})
}

func TestVolumeInUseIsNeitherDeletedNorUnstaged(t *testing.T) {
	eachKind(t, func(t *testing.T, kind rig.Kind) {
		d := rig.Start(t, kind.NewPool(t, gib))
		for _, content := range xfsAndBlock {
			v := d.Create(content, 300*mib).Mount()
			rig.WriteRecords(t, v.DataPath(), 8)
			rig.RequireCode(t, v.Delete(), codes.FailedPrecondition, "unstage")
			rig.RequireCode(t, v.Unstage(), codes.FailedPrecondition, "unpublish")

			// The notes are a convenience. The kernel's word must be enough.
			require.NoError(t, os.RemoveAll(filepath.Join(d.StateDir(), "mounts")))
			d.Restart()
			rig.RequireCode(t, v.Delete(), codes.FailedPrecondition)
			staging := v.Staging
			v.Staging += " elsewhere"
			require.NoError(t, v.Unstage())
			rig.RequireRecords(t, v.DataPath(), 8)

			v.Staging = staging
			v.Unmount()
			require.NoError(t, v.Delete())
		}
	})
}

func TestMountOptions(t *testing.T) {
	for filesystem, option := range map[string]string{rig.Ext4: "commit=17", rig.XFS: "logbsize=64k"} {
		lab.Run(t, filesystem, 0, func(t *testing.T) {
			d := rig.Start(t, rig.ThickLoop.NewPool(t, gib))
			v := d.Create(filesystem, 300*mib)
			v.Capability = rig.Capability(filesystem, "noatime", "nosuchoption=s3cret")
			rig.RequireCode(t, v.Stage(), codes.InvalidArgument, "nosuchoption")
			d.RequireNothingHeld()

			v.Capability = rig.Capability(filesystem, "defaults, noatime,nodev", " "+option, "sync", "norelatime,nostrictatime,nouser,x-systemd.automount,comment=a,silent,iversion")
			v.Mount()
			for _, path := range []string{v.Staging, v.Target} {
				require.Equal(t, "rw,nodev,noatime", mountAt(t, path).Options)
				require.Contains(t, mountAt(t, path).VFSOptions, option)
				require.Contains(t, mountAt(t, path).VFSOptions, "sync")
			}
			v.Capability = rig.Capability(filesystem, "noexec")
			rig.RequireCode(t, v.Stage(), codes.AlreadyExists)
			rig.RequireCode(t, v.Publish(), codes.AlreadyExists)
			require.NoError(t, v.PublishAt(v.Target+"2", true))
			require.Equal(t, "ro,nodev,noexec,noatime", mountAt(t, v.Target+"2").Options)
			requireWriteFails(t, filepath.Join(v.Target+"2", "data"))
			v.Capability = rig.Capability(filesystem, "discard")
			rig.RequireCode(t, v.PublishAt(v.Target+"3", false), codes.InvalidArgument, "discard")
			require.NotContains(t, d.Log(), "s3cret")
		})
	}
}

func TestAccessModes(t *testing.T) {
	onLoop(t, xfsAndBlock, func(t *testing.T, d *rig.Driver, content string) {
		for number, name := range csi.VolumeCapability_AccessMode_Mode_name {
			v, mode := d.Plan(content, 300*mib), csi.VolumeCapability_AccessMode_Mode(number)
			v.Capability.AccessMode.Mode = mode
			if name[:6] != "SINGLE" {
				rig.RequireCode(t, v.Create(), codes.InvalidArgument, name)
				continue
			}
			require.NoError(t, v.Create())
			v.Mount()
			if mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY {
				requireWriteFails(t, v.DataPath())
			} else {
				rig.WriteRecords(t, v.DataPath(), 1)
			}
			if mode == csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER {
				rig.RequireCode(t, v.PublishAt(v.Target+"2", false), codes.FailedPrecondition)
				require.NoError(t, v.Unpublish())
			}
			require.NoError(t, v.PublishAt(v.Target+"2", false))
		}
	})
}

func TestPathsThatAreNotTheVolumesAreLeftAlone(t *testing.T) {
	onLoop(t, xfsAndBlock, func(t *testing.T, d *rig.Driver, content string) {
		v, other := d.Create(content, 300*mib), d.Create(content, 300*mib).Mount()
		require.NoError(t, os.MkdirAll(v.Staging, 0o750))
		rig.RequireCode(t, v.Publish(), codes.FailedPrecondition, "not staged")
		require.NoError(t, v.Stage())
		rig.RequireCode(t, v.PublishAt(other.Target, false), codes.AlreadyExists)
		rig.RequireCode(t, v.UnpublishAt(other.Target), codes.FailedPrecondition)

		staging := v.Staging
		v.Staging = other.Staging
		rig.RequireCode(t, v.Publish(), codes.FailedPrecondition, "not staged")
		rig.RequireCode(t, v.Stage(), codes.AlreadyExists)
		require.NoError(t, v.Unstage())
		mountAt(t, other.Staging)
		mountAt(t, other.Target)
		v.Staging = staging + "2"
		rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, staging)

		if content != rig.Block {
			require.NoError(t, os.Mkdir(v.Target, 0o750))
		}
		rig.WriteRecords(t, v.DataPath(), 1)
		rig.RequireCode(t, v.Unpublish(), codes.FailedPrecondition, "holds data")
		rig.RequireRecords(t, v.DataPath(), 1)
		_, err := v.Stats()
		rig.RequireCode(t, err, codes.NotFound)
	})
}

func TestStatsAndTheRootsOwner(t *testing.T) {
	onLoop(t, []string{rig.Ext4, rig.XFS, rig.Block}, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Create(content, 300*mib).Mount()
		rig.WriteRecords(t, v.DataPath(), 256)
		usage, err := v.Stats()
		require.NoError(t, err)
		require.Equal(t, v.Seen(), usage[0].GetTotal())
		if content == rig.Block {
			require.Len(t, usage, 1)
			return
		}
		stat := rig.Statfs(t, v.Target)
		require.Equal(t, csi.VolumeUsage_BYTES, usage[0].GetUnit())
		require.EqualValues(t, (stat.Blocks-stat.Bfree)*4096, usage[0].GetUsed())
		require.EqualValues(t, stat.Bavail*4096, usage[0].GetAvailable())
		require.Equal(t, csi.VolumeUsage_INODES, usage[1].GetUnit())
		require.EqualValues(t, stat.Files, usage[1].GetTotal())
		require.EqualValues(t, stat.Files-stat.Ffree, usage[1].GetUsed())

		var root unix.Stat_t
		require.NoError(t, unix.Stat(v.Target, &root))
		require.EqualValues(t, 0o755, root.Mode&0o7777)
		require.NoError(t, os.Chown(v.Target, 1234, 5678))
		v.Unmount()
		require.NoError(t, unix.Stat(v.Mount().Target, &root))
		require.EqualValues(t, 1234, root.Uid)
	})
}

func TestFrozenOrShutDownFilesystemIsUnstaged(t *testing.T) {
	onLoop(t, []string{rig.XFS}, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Create(content, 300*mib).Mount()
		rig.WriteRecords(t, v.DataPath(), 8)
		for _, action := range []string{"freeze", "shutdown"} {
			rig.Run(t, "xfs_io", "-x", "-c", action, v.Target)
			v.Unmount()
			d.RequireNothingHeld()
			rig.RequireRecords(t, v.Mount().DataPath(), 8)
		}
	})
}

// In a container, a directory of kubelet's that is missing means that a mount there would reach no pod.
func TestCallersDirectoriesAreNeverMade(t *testing.T) {
	onLoop(t, xfsAndBlock, func(t *testing.T, d *rig.Driver, content string) {
		v, absent := d.Create(content, 300*mib), rig.Dir(t)+"/kubelet"
		staging := v.Staging
		v.Staging = absent + "/globalmount"
		rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "node.kubeletDir")
		d.RequireNothingHeld()
		v.Staging = staging
		require.NoError(t, v.Stage())
		rig.RequireCode(t, v.PublishAt(absent+"/mount", false), codes.FailedPrecondition, "node.kubeletDir")
		require.NoDirExists(t, absent)
	})
}
