package standalone

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestNewFilesystemsSuitOldKernelsAndLargeGrowth(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ThinLoop.NewPool(t, 3*size.TiB))
		for _, bytes := range []int64{1, 17 * mib, 129 * mib, 131 * mib, 301 * mib, 1_000_000_000, 16*gib + mib, 64*gib - mib, 100 * gib} {
			v := d.Create(rig.Ext4, bytes)
			require.Equal(t, "4096", ext4Field(t, v, "Block size"))
			require.Equal(t, "8192", ext4Field(t, v, "Inodes per group"), "at %d bytes", bytes)
			require.ElementsMatch(t, strings.Fields("has_journal ext_attr dir_index filetype meta_bg extent 64bit flex_bg "+
				"sparse_super large_file huge_file dir_nlink extra_isize metadata_csum"), strings.Fields(ext4Field(t, v, "Filesystem features")))
			v.Fsck()
			require.NoError(t, v.Mount().NodeExpand(), "a new filesystem fills its device")

			v = d.Create(rig.XFS, bytes)
			require.Equal(t, max(300*mib, size.RoundUp(bytes, mib)), v.Size)
			var incompatible, readOnlyCompatible, groupBlocks int64
			_, err := fmt.Sscanf(rig.Run(t, "xfs_db", "-r", "-c", "sb 0", "-c", "print features_incompat features_ro_compat agblocks", v.Path()),
				"features_incompat = %v\nfeatures_ro_compat = %v\nagblocks = %d", &incompatible, &readOnlyCompatible, &groupBlocks)
			require.NoError(t, err)
			require.EqualValues(t, 0xb, incompatible, "ftype, sparse inodes and bigtime")
			require.EqualValues(t, 0xd, readOnlyCompatible, "finobt, reflink and inobtcount")
			require.GreaterOrEqual(t, groupBlocks*4096, min(v.Size-16*mib, 16*gib))
			v.Fsck()
			v.Mount().RequireSeen()
		}
	})
}

func digest(t *testing.T, path string) string {
	t.Helper()
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, file)
	require.NoError(t, err)
	return string(sum.Sum(nil))
}

func overwrite(t *testing.T, path string, offset int64, data []byte) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_SYNC, 0)
	require.NoError(t, err)
	defer file.Close()
	_, err = file.WriteAt(data, offset)
	require.NoError(t, err)
}

func TestVolumeThatLooksBlankIsNeverFormatted(t *testing.T) {
	for _, filesystem := range filesystems {
		lab.Run(t, filesystem, 0, func(t *testing.T) {
			d := rig.Start(t, rig.ThickLoop.NewPool(t, 2*gib))
			v := d.Create(filesystem, 300*mib).Mount()
			rig.WriteRecords(t, v.DataPath(), 8)
			v.Unmount()
			v.Capability = rig.Capability(map[string]string{rig.Ext4: rig.XFS, rig.XFS: rig.Ext4}[filesystem])
			rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "holds "+filesystem)
			rig.RequireCode(t, v.Create(), codes.AlreadyExists)

			overwrite(t, v.Path(), 0, make([]byte, 4096))
			before := digest(t, v.Path())
			v.Capability = rig.Capability(filesystem)
			require.NoError(t, v.Create())
			rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "superblock")
			_, err := v.Expand(gib)
			rig.RequireCode(t, err, codes.Internal, "superblock")
			require.Equal(t, before, digest(t, v.Path()))
			d.RequireNothingHeld()
		})
	}
}

func TestExt4WithRecordedErrors(t *testing.T) {
	onLoop(t, []string{rig.Ext4}, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Plan(content, 64*mib)
		v.Capability = rig.Capability(content, "errors=continue")
		require.NoError(t, v.Create())
		rig.WriteRecords(t, v.Mount().DataPath(), 8)
		device := filepath.Base(mountAt(t, v.Staging).Source)
		require.NoError(t, os.WriteFile("/sys/fs/ext4/"+device+"/trigger_fs_error", []byte("test"), 0))
		rig.Run(t, "sync", "-f", v.Target)
		pending, err := v.Expand(256 * mib)
		require.NoError(t, err)
		require.True(t, pending)
		rig.RequireCode(t, v.NodeExpand(), codes.FailedPrecondition, "recorded errors")

		v.Unmount()
		v.Mount().RequireSeen()
		rig.RequireRecords(t, v.DataPath(), 8)
		require.NoError(t, os.Mkdir(filepath.Join(v.Target, "lost"), 0o750))
		rig.WriteRecords(t, filepath.Join(v.Target, "lost", "orphan"), 1)
		v.Unmount()
		v.Fsck()

		// Only a repair that asks questions can mend this.
		rig.Run(t, "debugfs", "-w", "-R", "clri /lost", v.Path())
		rig.Run(t, "debugfs", "-w", "-R", "ssv state 3", v.Path())
		rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "could lose data", "ro")
		v.Capability = rig.Capability(content, "ro")
		rig.RequireRecords(t, v.Mount().DataPath(), 8)
	})
}

func TestExt4WithoutTheCapabilityToGrowStillMounts(t *testing.T) {
	lab.Run(t, "ext4", 0, func(t *testing.T) {
		d := rig.NewDriver(t, rig.ThickLoop.NewPool(t, gib))
		without(d, "sys_resource")
		v := d.Start().Create(rig.Ext4, 64*mib)
		require.Contains(t, d.Log(), "CAP_SYS_RESOURCE")
		pending, err := v.Expand(256 * mib)
		require.NoError(t, err)
		require.True(t, pending)
		require.Less(t, v.Mount().Seen(), 64*mib)
		rig.RequireCode(t, v.NodeExpand(), codes.FailedPrecondition, "CAP_SYS_RESOURCE")
	})
}

func without(d *rig.Driver, capability string) {
	d.Binary, d.Args = "setpriv", append([]string{"--bounding-set", "-" + capability, "--inh-caps", "-" + capability, d.Binary}, d.Args...)
}
