package standalone

import (
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// requireCopy checks a copy as it arrives, and beside its source, and deletes it.
func requireCopy(t *testing.T, v *rig.Volume, acknowledged int64) {
	t.Helper()
	if v.Made().Fsck(); v.Content != rig.Block {
		require.Equal(t, v.Size, v.SuperblockSize(), "it arrives grown")
	}
	v.Mount().RequireSeen()
	rig.RequirePrefix(t, v.DataPath(), acknowledged)
	v.Unmount()
	require.NoError(t, v.Delete())
}

func TestCopiesUnderAWriter(t *testing.T) {
	for _, kind := range rig.CopyKinds {
		for _, content := range []string{rig.Ext4, rig.XFS, rig.Block} {
			if quick := kind.Need(content) == 0 || kind == rig.ThinLVM && content == rig.Ext4; testing.Short() && !quick {
				continue
			}
			lab.Run(t, kind.Name+"/"+content, kind.Need(content), func(t *testing.T) {
				t.Parallel()
				d := rig.Start(t, kind.NewPool(t, 4*gib))
				empty := d.Capacity("default")
				source := d.Create(content, 320*mib).Mount()
				writer := rig.StartWriter(t, source.DataPath())
				for range 20 {
					writer.Advance()
				}
				if !kind.CopiesLive(content) {
					writer.Stop()
				}
				atSnapshot := writer.Acknowledged()
				snapshot := source.Snapshot()
				afterwards := writer.Acknowledged()
				requireCopy(t, source.PlanClone(400*mib), afterwards)
				source.Grow(480 * mib)
				if kind.CopiesLive(content) {
					writer.Advance()
					rig.RequireRecords(t, source.DataPath(), writer.Stop())
				}
				beside := snapshot.PlanRestore(snapshot.Last.GetSizeBytes()).Made().Mount()
				require.LessOrEqual(t, rig.RequirePrefix(t, beside.DataPath(), atSnapshot), afterwards+1, "later writes reached the snapshot")
				for _, v := range []*rig.Volume{beside, source} {
					v.Unmount()
					v.Fsck()
					require.NoError(t, v.Delete())
				}

				d.Restart()
				require.NoError(t, snapshot.Take(), "a repeat works without the source")
				requireCopy(t, snapshot.PlanRestore(640*mib), atSnapshot)
				require.NoError(t, snapshot.Delete())
				rig.Eventually(t, "all space is back", func() bool { return d.Capacity("default") == empty })
				require.Empty(t, d.Pool.Stored(t))
				d.RequireNothingHeld()
			})
		}
	}
}

// Each volume is made from the last, for 1G, though the pools round differently. Its holes must stay zeros on a disk that is not.
func TestCopiesTravelBetweenPools(t *testing.T) {
	const request = 1_000_000_000
	lab.Run(t, "every kind", lab.LVM|lab.Ext4Growth, func(t *testing.T) {
		t.Parallel()
		var flags []string
		for _, kind := range rig.Kinds[1:] {
			pool := kind.NewPool(t, 8*gib)
			if flags = append(flags, "--pool", "name="+kind.Name+","+pool.Settings); kind == rig.ThickLVM {
				pool.Run(t, "lvcreate", "--size", "64m", "--name", "other", pool.Group)
				rig.WriteRecords(t, "/dev/"+pool.Group+"/other", 16<<10)
				pool.Run(t, "lvremove", "--yes", pool.Group+"/other")
			}
		}
		d := rig.Start(t, rig.ThickLoop.NewPool(t, 8*gib), flags...)
		for _, content := range []string{rig.Block, rig.Ext4} {
			v := d.Create(content, request).Mount()
			rig.WriteRecords(t, v.DataPath(), 300)
			v.Unmount()
			for i, pool := range []string{rig.ThinLVM.Name, rig.ThickLVM.Name, rig.ThinLoop.Name, "default"} {
				next := v.PlanClone(request)
				if i != 0 && i != 2 {
					snapshot := v.Snapshot()
					require.LessOrEqual(t, snapshot.Last.GetSizeBytes(), int64(request))
					next = snapshot.PlanRestore(request)
				}
				v = next.In(pool).Made().Mount()
				require.EqualValues(t, 300, rig.RequirePrefix(t, v.DataPath(), 300))
				v.Unmount()
			}
			v.Fsck()
		}
		require.NotContains(t, d.Log(), "cannot tell which blocks")
		require.NotContains(t, d.Log(), "cannot say which blocks")
	})
}

func TestBadCopiesAreRefused(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ThickLoop.NewPool(t, 2*gib).With("growth-reserve=0"))
		xfs, block := d.Create(rig.XFS, 500*mib), d.Create(rig.Block, 8*mib)
		snapshot := xfs.Snapshot()
		require.Equal(t, 499*mib+1, snapshot.Last.GetSizeBytes())
		rig.RequireCode(t, snapshot.PlanRestore(499*mib).Create(), codes.OutOfRange, "ask for at least 500Mi")
		rig.RequireCode(t, xfs.PlanClone(300*mib).Create(), codes.OutOfRange, "never shrinks")
		rig.RequireCode(t, snapshot.PlanRestore(2*gib).Create(), codes.ResourceExhausted, "the largest size that fits is 1040Mi")

		other := snapshot.PlanRestore(500 * mib)
		other.Capability = rig.Capability(rig.Ext4)
		rig.RequireCode(t, other.Create(), codes.InvalidArgument, "whose fstype is xfs")
		other.Capability = rig.Capability("")
		other.Made().Made().Fsck()
		other.Source = xfs.PlanClone(0).Source
		rig.RequireCode(t, other.Create(), codes.AlreadyExists, "with the source")
		other.Source, other.Capability = nil, rig.Capability(rig.XFS)
		rig.RequireCode(t, other.Create(), codes.AlreadyExists, "with the source")

		mounted := block.PlanClone(500 * mib)
		mounted.Capability = rig.Capability(rig.XFS)
		rig.RequireCode(t, mounted.Create(), codes.InvalidArgument, "never mounted")
		_, err := d.CreateSnapshot(t.Context(), &csi.CreateSnapshotRequest{Name: "a", SourceVolumeId: xfs.ID, Parameters: map[string]string{"pool": "b"}})
		rig.RequireCode(t, err, codes.InvalidArgument, "takes no parameters")

		// A volume and a snapshot may share a name, and neither's calls reach the other.
		twin := &rig.Snapshot{Name: xfs.Name, Of: xfs}
		require.NoError(t, twin.Take())
		rig.RequireCode(t, xfs.PlanSnapshot().Take(), codes.ResourceExhausted, "needs 500Mi", "room for 40Mi")
		disguised := d.Plan(rig.XFS, 0)
		for _, disguised.ID = range []string{twin.ID, "v" + twin.ID[1:]} {
			rig.RequireCode(t, disguised.Stage(), codes.NotFound)
			require.NoError(t, disguised.Delete())
		}
		require.NoError(t, (&rig.Snapshot{ID: "s" + xfs.ID[1:], Of: xfs}).Delete())
		require.Len(t, d.Pool.Stored(t), 5)
		volumes, err := d.ListVolumes(t.Context(), &csi.ListVolumesRequest{})
		require.NoError(t, err)
		require.Len(t, volumes.GetEntries(), 3)
	})
}

func TestTinyClaimRestoresIntoItsOwnSize(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		snapshot := rig.Start(t, rig.ThinLoop.NewPool(t, 2*gib)).Create(rig.XFS, 10*mib).Snapshot()
		require.LessOrEqual(t, snapshot.Last.GetSizeBytes(), 10*mib)
		require.Equal(t, 300*mib, snapshot.PlanRestore(10*mib).Made().Size)
	})
}

// A filesystem whose journal was never replayed calls blocks free that are not.
func TestCrashedFilesystemIsCopiedWhole(t *testing.T) {
	for _, filesystem := range []string{rig.Ext4, rig.XFS} {
		lab.Run(t, filesystem, 0, func(t *testing.T) {
			d := rig.Start(t, rig.ThinFreezeLoop.NewPool(t, 4*gib))
			source := d.Create(filesystem, gib).Mount()
			const count = 160 << 8
			rig.WriteRecords(t, source.DataPath(), count)
			rig.Run(t, "xfs_io", "-x", "-c", "shutdown", source.Target)
			source.Unmount()
			clone := source.PlanClone(gib).Made()
			require.Contains(t, d.Log(), "cannot say which blocks are free")
			clone.Fsck()
			rig.RequireRecords(t, clone.Mount().DataPath(), count)
		})
	}
}

func TestFreezeHasALimit(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.FreezeLoop.NewPool(t, 2*gib), "--freeze-limit", "1ms")
		source := d.Create(rig.XFS, 300*mib).Mount()
		rig.WriteRecords(t, source.Target+"/more", 32<<8)
		writer, snapshot := rig.StartWriter(t, source.DataPath()), source.PlanSnapshot()
		for range 3 {
			rig.RequireCode(t, snapshot.Take(), codes.FailedPrecondition, "limit of 1ms", "stop its pods", "LVM pool", "--freeze-limit")
			writer.Advance()
		}
		require.Equal(t, 1, strings.Count(d.Log(), "held a volume's writes"), "a repeat must not freeze it again")
		require.Len(t, d.Pool.Stored(t), 1)
		written := writer.Stop()
		source.Unmount()
		require.NoError(t, snapshot.Take())
		requireCopy(t, snapshot.PlanRestore(400*mib), written)
	})
}

// Backup tools freeze a filesystem themselves before they ask for a snapshot.
func TestAnothersFreezeIsLeftAlone(t *testing.T) {
	for _, kind := range rig.CopyKinds {
		if testing.Short() && kind.LVM {
			continue
		}
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) {
			t.Parallel()
			source := rig.Start(t, kind.NewPool(t, 2*gib)).Create(rig.XFS, 300*mib).Mount()
			rig.WriteRecords(t, source.DataPath(), 100)
			rig.Run(t, "fsfreeze", "--freeze", source.Target)
			snapshot := source.PlanSnapshot()
			err := snapshot.Finish()
			rig.Run(t, "fsfreeze", "--unfreeze", source.Target)
			// Before Linux 6.6, the device mapper cannot join another's freeze.
			if err != nil && kind.LVM {
				rig.RequireCode(t, err, codes.FailedPrecondition, "remove the fsfreeze hook")
				err = snapshot.Finish()
			}
			require.NoError(t, err)
			requireCopy(t, snapshot.PlanRestore(300*mib), 100)
			source.Unmount()
			require.NoError(t, source.Delete())
		})
	}
}
