package crash

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/docs"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestDocumentedRepairOfAZeroedSuperblock(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM} {
		for filesystem, tool := range map[string]string{rig.Ext4: "e2fsck -f", rig.XFS: "xfs_repair"} {
			if testing.Short() && kind.LVM {
				continue
			}
			lab.Run(t, kind.Name+"/"+filesystem, kind.Need(), func(t *testing.T) {
				d := rig.Start(t, kind.NewPool(t, gib))
				v := d.Create(filesystem, 300*mib).Mount()
				rig.WriteRecords(t, v.DataPath(), 16)
				v.Unmount()
				device := rig.Must(os.OpenFile(v.Path(), os.O_WRONLY|os.O_SYNC, 0))(t)
				rig.Must(device.Write(make([]byte, 4096)))(t)
				require.NoError(t, device.Close())
				rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "superblock", "docs/recovery.md")
				require.Contains(t, v.Health(), "INACCESSIBLE VolumeDamaged")

				paste := func(commands string) {
					rig.Run(t, "env", "VOLUME="+v.Path(), "MOUNT_POINT="+d.Dir+"/by hand", "sh", "-ec", commands)
				}
				paste(strings.Replace(docs.Block(t, "docs/recovery.md", tool), "e2fsck", "e2fsck -b 32768 -B 4096", 1))
				paste(docs.Block(t, "docs/recovery.md", "X-mount.mkdir"))
				rig.RequireRecords(t, d.Dir+"/by hand/data", 16)
				rig.Run(t, "umount", d.Dir+"/by hand")
				requireWhole(t, v)
			})
		}
	}
}
