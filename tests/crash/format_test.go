package crash

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// withStored runs a driver on an archive in testdata. The driver wrote those at their format version, and they must
// never be made again. Each holds a pool (a directory, or the disk of a group named as the archive) and the file "ids".
func withStored(t *testing.T, version string, kind rig.Kind, use func(t *testing.T, d *rig.Driver, ids []string)) {
	t.Helper()
	need, name := kind.Need(rig.Ext4), version+"-"+kind.Name
	if kind.LVM {
		// The group's name and UUID are fixed, so it could meet its twin on a host.
		need = lab.Disposable
	}
	lab.Run(t, kind.Name, need, func(t *testing.T) {
		dir := rig.Dir(t)
		rig.Run(t, "tar", "--extract", "--file", "testdata/"+name+".tar.gz", "--directory", dir)
		pool := kind.LoopPool(dir + "/pool")
		if kind.LVM {
			pool = kind.Group(dir, name, rig.Must(lab.AttachDisk(dir+"/disk"))(t))
		}
		use(t, rig.Start(t, pool), strings.Fields(string(rig.Must(os.ReadFile(dir+"/ids"))(t))))
	})
}

// The ids are of one volume for each of contents. Each has the smallest size, is named as its content, and holds 16 records.
func TestFormatVersion1Opens(t *testing.T) {
	for _, kind := range rig.Kinds {
		withStored(t, "v1", kind, func(t *testing.T, d *rig.Driver, ids []string) {
			for i, content := range contents {
				v := d.Plan(content, smallest[content])
				v.Name = content
				require.NoError(t, v.Create())
				require.Equal(t, ids[i], v.ID)
				v.Mount().Grow(v.Size + 128*mib)
				v.RequireSeen()
				requireWhole(t, v)
			}
		})
	}
}

// The ids are of an ext4 snapshot and a block snapshot, of the smallest size and with 16 records, whose sources have since changed or gone.
// The second was cut off by a kill: on thick LVM it is pending, and on thick loop it has the mark of a reflink.
func TestFormatVersion2Opens(t *testing.T) {
	for _, kind := range rig.Kinds {
		withStored(t, "v2", kind, func(t *testing.T, d *rig.Driver, ids []string) {
			for i, content := range []string{rig.Ext4, rig.Block} {
				snapshot := &rig.Snapshot{ID: ids[i], Of: d.Plan(content, 0)}
				rig.Eventually(t, "the snapshot is ready", func() bool { return snapshot.Listed().GetReadyToUse() })
				require.Equal(t, 2027, snapshot.Listed().GetCreationTime().AsTime().Year())
				v := snapshot.PlanRestore(2 * smallest[content]).Made().Mount()
				v.RequireSeen()
				requireWhole(t, v)
			}
		})
	}
}
