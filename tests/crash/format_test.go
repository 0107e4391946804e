package crash

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// The archives in testdata were written by the driver at format version 1, and must never be made again.
// Each holds a pool (a directory, or the disk of a group named as the archive) and the file "ids", which lists
// one volume for each of contents. Each volume has the smallest size, is named as its content, and holds 16 records.
func TestFormatVersion1Opens(t *testing.T) {
	for _, kind := range rig.Kinds {
		need := kind.Need(rig.Ext4)
		if kind.LVM {
			// The group's name and UUID are fixed, so it could meet its twin on a host.
			need = lab.Disposable
		}
		lab.Run(t, kind.Name, need, func(t *testing.T) {
			dir := rig.Dir(t)
			rig.Run(t, "tar", "--extract", "--file", "testdata/v1-"+kind.Name+".tar.gz", "--directory", dir)
			pool := kind.LoopPool(dir + "/pool")
			if kind.LVM {
				pool = kind.Group(dir, "v1-"+kind.Name, rig.Must(lab.AttachDisk(dir+"/disk"))(t))
			}
			d := rig.Start(t, pool)
			ids := strings.Fields(string(rig.Must(os.ReadFile(dir + "/ids"))(t)))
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
