// Package transfer copies volumes between nodes that run in its own process, so that the race detector sees both ends.
package transfer

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/network"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

const mib, gib = size.MiB, size.GiB

func TestMain(m *testing.M) { lab.Main(m) }

// TestCutTransfer cuts either node's connection early, half way and late. Nothing half made is left, and the next call makes the volume.
func TestCutTransfer(t *testing.T) {
	const data = 16 * mib
	for _, kinds := range [][2]rig.Kind{{rig.FreezeLoop, rig.ReflinkLoop}, {rig.ReflinkLoop, rig.ThinFreezeLoop}, {rig.ThickLVM, rig.ThinLVM}, {rig.ThinLVM, rig.ThickLVM}} {
		if testing.Short() && kinds[0] != rig.FreezeLoop {
			continue
		}
		content, bytes := rig.XFS, 300*mib
		if kinds[0].LVM {
			content, bytes = rig.Ext4, 16*mib
		}
		lab.Run(t, kinds[0].Name+" to "+kinds[1].Name, kinds[0].Need(content), func(t *testing.T) {
			t.Parallel()
			nodes := network.New(t)
			from, to := nodes.Join("from", kinds[0].NewPool(t, 2*gib)), nodes.Join("to", kinds[1].NewPool(t, 2*gib))
			source := from.Create(content, bytes+2*data).Mount()
			rig.WriteRecords(t, source.DataPath(), data/records.Size)
			snapshot, writer := source.Snapshot(), rig.StartWriter(t, source.Target+"/more")
			for _, planned := range []*rig.Volume{snapshot.PlanRestore(2 * source.Size), source.PlanClone(2 * source.Size)} {
				v := to.Adopt(planned)
				for _, cut := range []*network.Member{from, to} {
					for _, after := range []int64{mib / 4, data / 2, data} {
						rig.Eventually(t, "nothing half made is left", func() bool { return len(to.Pool.Stored(t)) == 0 && len(from.Pool.Stored(t)) == 2 })
						cut.CutAfter.Store(after)
						rig.RequireCode(t, v.Create(), codes.Unavailable, "transfer between the nodes was cut")
						writer.Advance()
					}
				}
				v.Made().Fsck()
				require.Equal(t, v.Size, v.SuperblockSize())
				rig.RequirePrefix(t, v.Mount().DataPath(), data/records.Size)
				v.Unmount()
				require.NoError(t, v.Delete())
			}
			require.NoError(t, snapshot.Delete())
			writer.Stop()
			source.Unmount()
		})
	}
}

func TestVolumeLeavesAFullPool(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		nodes := network.New(t)
		from, to := nodes.Join("from", rig.FreezeLoop.NewPool(t, 400*mib)), nodes.Join("to", rig.ThinLoop.NewPool(t, 2*gib))
		source := from.Create(rig.XFS, 300*mib).Mount()
		rig.WriteRecords(t, source.DataPath(), 100)
		rig.RequireCode(t, source.PlanSnapshot().Take(), codes.FailedPrecondition, "the snapshot needs 300Mi")
		moved := to.Adopt(source.PlanClone(gib))
		rig.RequireCode(t, moved.Create(), codes.FailedPrecondition, `on node "from"`, "stop the source's pods")
		source.Unmount()
		rig.RequirePrefix(t, moved.Made().Mount().DataPath(), 100)
		moved.RequireSeen()
		moved.Unmount()

		snapshot := to.Create(rig.Block, mib).Snapshot()
		require.NotNil(t, snapshot.Listed())
		require.NoError(t, source.Delete())
		rig.RequireCode(t, to.Adopt(source.PlanClone(gib/2)).Create(), codes.NotFound, "its source")
		from.Leave()
		rig.RequireCode(t, to.Adopt(source.PlanClone(gib/2)).Create(), codes.Unavailable, `node "from"`)
		require.NoError(t, moved.Create(), "a repeat needs no source")
		_, err := to.ListSnapshots(t.Context(), &csi.ListSnapshotsRequest{})
		rig.RequireCode(t, err, codes.Unavailable, `node "from"`)
	})
}
