package standalone

import (
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

// scatteredBytes is enough for a copy to ask the filesystem which blocks are free.
const scatteredBytes = 160 * mib

// scatter frees short runs all over a file and writes single blocks, until the maps of a copy have thousands of entries.
func scatter(t *testing.T, path string, random *rand.Rand) {
	t.Helper()
	file := rig.Must(os.OpenFile(path, os.O_WRONLY, 0))(t)
	defer file.Close()
	anywhere := func() int64 { return random.Int64N(scatteredBytes/records.Size-32) * records.Size }
	for range 600 {
		require.NoError(t, unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, anywhere(), (1+random.Int64N(32))*records.Size))
	}
	for range 1000 {
		rig.Must(file.WriteAt(records.Record(random.Int64()), anywhere()))(t)
	}
	require.NoError(t, file.Sync())
}

// The second round writes to a source that shares blocks with its first snapshot.
func TestScatteredDataIsCopiedWhole(t *testing.T) {
	for _, kind := range rig.CopyKinds {
		for _, content := range []string{rig.Ext4, rig.XFS} {
			if testing.Short() && kind.Need(content) != 0 {
				continue
			}
			lab.Run(t, kind.Name+"/"+content, kind.Need(content), func(t *testing.T) {
				t.Parallel()
				d := rig.Start(t, kind.NewPool(t, 4*gib), "--freeze-limit", "5m", "--pool", "name=other,"+rig.ThinLoop.NewPool(t, gib).Settings)
				source, random := d.Create(content, 320*mib).Mount(), rand.New(rand.NewPCG(6, 2))
				rig.Run(t, "fallocate", "--length", fmt.Sprint(scatteredBytes), source.DataPath())
				var snapshot *rig.Snapshot
				for range 2 {
					scatter(t, source.DataPath(), random)
					snapshot = source.Snapshot()
				}
				want := digest(t, source.DataPath())
				for _, v := range []*rig.Volume{source.PlanClone(400 * mib), snapshot.PlanRestore(400 * mib), snapshot.PlanRestore(400 * mib).In("other")} {
					require.Equal(t, want, digest(t, v.Made().Mount().DataPath()), "from %v into %v", v.Source, v.Parameters)
					v.Unmount()
					require.NoError(t, v.Delete())
				}
			})
		}
	}
}
