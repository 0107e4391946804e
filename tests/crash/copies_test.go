package crash

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/volume"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// copying is one case of the sweep of copies: a call that makes a snapshot or a volume, or one that deletes it.
type copying struct {
	name           string
	make, unmake   func() error
	path           string
	check          func()
	interruptsMake bool
}

var copyInterruptions = []interruption{{mode: "fail"}, {mode: "kill", restart: true}, {mode: "kill", restart: true, opposite: true}}

// TestSweepOfCopies interrupts each step of a snapshot, its deletion, a restore and a clone, with a writer on the source.
func TestSweepOfCopies(t *testing.T) {
	var points atomic.Int64
	t.Cleanup(func() { t.Logf("swept %d points", points.Load()) })
	for _, kind := range rig.CopyKinds {
		contents := []string{rig.XFS, rig.Block}
		// In a guest each point takes seconds. Ext4's smallest volume is the quickest to wipe, and has every step of a block volume.
		if kind.LVM {
			contents = []string{rig.Ext4}
		}
		for _, content := range contents {
			if testing.Short() && (kind != rig.ReflinkLoop || content != rig.Block) {
				continue
			}
			lab.Run(t, kind.Name+"/"+content, kind.Need(content), func(t *testing.T) {
				t.Parallel()
				s := newSweep(t, kind, content)
				s.reach(published)
				if !kind.CopiesLive(content) {
					s.reach(staged)
				}
				kept := s.v.Snapshot()
				for _, c := range s.copyings(kept) {
					points.Add(everyPoint(s, c.name, copyInterruptions, func(how interruption, step int) (string, bool) { return s.interruptCopy(c, how, step) }))
				}
				require.NoError(t, kept.Delete())
				s.check(false)
			})
		}
	}
}

func (s *sweep) copyings(kept *rig.Snapshot) (all []copying) {
	snapshot := foreseeSnapshot(s.v)
	check := func(v *rig.Volume) {
		if v.Fsck(); v.Content != rig.Block {
			require.Equal(s, v.Size, v.SuperblockSize())
		}
		rig.RequirePrefix(s, v.Mount().DataPath(), s.records)
		v.Unmount()
	}
	taking := copying{"snapshot", snapshot.Finish, snapshot.Delete, s.d.Pool.PathOf(snapshot.ID), func() {
		restored := snapshot.PlanRestore(s.v.Size).Made()
		check(restored)
		require.NoError(s, restored.Delete())
	}, true}
	deleting := taking
	deleting.name, deleting.interruptsMake = "delete snapshot", false
	all = append(all, taking, deleting)
	for name, v := range map[string]*rig.Volume{"restore": kept.PlanRestore(s.v.Size + growthStep), "clone": s.v.PlanClone(s.v.Size + growthStep)} {
		all = append(all, copying{name, v.Create, v.Delete, foresee(s, s.d, v).Path(), func() { check(v) }, true})
	}
	return all
}

func foreseeSnapshot(v *rig.Volume) *rig.Snapshot {
	snapshot := v.PlanSnapshot()
	id, _ := volume.ParseID(v.ID)
	id.Key, id.Snapshot = volume.SnapshotKeyOf(snapshot.Name), true
	snapshot.ID = id.String()
	return snapshot
}

func (s *sweep) interruptCopy(c copying, how interruption, step int) (name string, fired bool) {
	call, opposite := c.make, c.unmake
	if !c.interruptsMake {
		require.NoError(s, c.make())
		call, opposite = opposite, call
	}
	var writer rig.Writer
	if s.state == published {
		writer = rig.StartWriter(s, s.v.DataPath())
	}
	require.NoError(s, os.WriteFile(s.faultFile(), fmt.Append(nil, how.mode, " ", step), 0o600))
	err := call()
	name, fired = s.disarm()
	require.True(s, err == nil || fired, "%v", err)
	if how.restart {
		s.d.Restart()
	}
	if how.opposite {
		call = opposite
	}
	require.NoError(s, call(), "the second call must work at the first try")
	if writer.Writer != nil {
		writer.Advance()
		writer.Stop()
	}
	if c.interruptsMake != how.opposite {
		c.check()
		require.NoError(s, c.unmake())
	}
	require.NoFileExists(s, c.path)
	// Only the source and the kept snapshot are left.
	rig.Eventually(s, "all space is back", func() bool { return s.d.Capacity("default") == sweepPool-2*s.v.Size })
	require.Len(s, s.d.Pool.Stored(s), 2)
	return name, fired
}

// TestSweepOfGrowthUnderASnapshot interrupts the growth of a thick volume whose snapshot has yet to be copied out.
func TestSweepOfGrowthUnderASnapshot(t *testing.T) {
	if testing.Short() {
		t.Skip("each point takes seconds in a guest; `make crash` runs this")
	}
	lab.Run(t, rig.ThickLVM.Name, lab.LVM|lab.Ext4Growth, func(t *testing.T) {
		t.Parallel()
		s := newSweep(t, rig.ThickLVM, rig.Ext4)
		s.reach(published)
		require.NoError(t, os.WriteFile(s.stalledFile(), []byte("copy"), 0o600))
		snapshot, first := s.v.PlanSnapshot(), s.v.Size
		require.NoError(t, snapshot.Take())
		writer := rig.StartWriter(t, s.v.Target+"/more")
		points := everyPoint(s, "grow under a snapshot", interruptions, func(how interruption, step int) (string, bool) {
			rig.Eventually(t, "the copy is under way", func() bool { return strings.Contains(s.d.Log(), "stalled at copy") })
			s.v.Size += growthStep
			require.NoError(t, os.WriteFile(s.faultFile(), fmt.Append(nil, how.mode, " ", step), 0o600))
			err := expand(0)(s.v)
			name, fired := s.disarm()
			require.True(t, err == nil || fired, "%v", err)
			if how.restart {
				s.d.Restart()
			}
			if how.opposite {
				require.NoError(t, expand(growthStep)(s.v))
			}
			require.NoError(t, expand(0)(s.v))
			s.v.RequireSeen()
			writer.Advance()
			return name, fired
		})
		t.Logf("swept %d points", points)
		rig.RequireRecords(t, s.v.Target+"/more", writer.Stop())

		require.False(t, snapshot.Listed().GetReadyToUse())
		require.NoError(t, os.Remove(s.stalledFile()))
		require.NoError(t, snapshot.Finish())
		restored := snapshot.PlanRestore(first).Made()
		restored.Fsck()
		rig.RequireRecords(t, restored.Mount().DataPath(), s.records)
		require.NoFileExists(t, restored.Target+"/more")
		restored.Unmount()
		require.NoError(t, errors.Join(restored.Delete(), snapshot.Delete()))
		s.check(true)
	})
}
