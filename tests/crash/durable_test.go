package crash

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// A cut between the commit of an xfs growth and its secondary superblocks leaves those at the old size.
func TestStaleSecondarySuperblockIsRewritten(t *testing.T) {
	lab.Run(t, "xfs", 0, func(t *testing.T) {
		v := rig.Start(t, rig.ThickLoop.NewPool(t, gib)).Create(rig.XFS, 300*mib)
		v.Grow(316 * mib)
		for _, repeat := range []func(){func() { v.Grow(316 * mib) }, func() { v.Mount().Unmount() }} {
			rig.Run(t, "xfs_db", "-x", "-c", "sb 1", "-c", fmt.Sprint("write dblocks ", 300*mib/4096), v.Path())
			_, err := lab.Command(t.Context(), "xfs_repair", "-n", v.Path())
			require.ErrorContains(t, err, "do not match")
			repeat()
			v.Fsck()
		}
	})
}

// A random power cut seldom falls in the moment after an answer. This test always does.
func TestAnswersAreDurable(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThinLoop} {
		lab.Run(t, kind.Name, 0, func(t *testing.T) {
			host := rig.HostFilesystem(t, rig.XFS, 4*gib)
			device := rig.Run(t, "findmnt", "--noheadings", "--output", "SOURCE", host)
			d := rig.Start(t, kind.LoopPool(host))
			cut := func() {
				// The filesystem stops at once, and drops what is not in its log.
				rig.Run(t, "xfs_io", "-x", "-c", "shutdown", host)
				d.Kill()
				require.NoError(t, lab.Release(d.Dir))
				for _, above := range rig.Must(lab.Devices(host))(t) {
					rig.Run(t, "losetup", "--detach", above.Path)
				}
				rig.Eventually(t, "the disk is free", func() bool { _, err := lab.Command(t.Context(), "umount", host); return err == nil })
				rig.Run(t, "mount", device, host)
				d.Start()
			}
			for _, content := range contents {
				v := d.Create(content, smallest[content])
				cut()
				require.Equal(t, v.Size, rig.Length(t, v.Path()))
				v.Fsck()
				v.Mount().Unmount()
				if content != rig.Ext4 {
					v.Grow(2 * v.Size)
					cut()
					require.Equal(t, v.Size, rig.Length(t, v.Path()))
				}
				require.NoError(t, v.Delete())
				cut()
				_, err := os.Stat(v.Path())
				require.ErrorIs(t, err, os.ErrNotExist)
			}
		})
	}
}
