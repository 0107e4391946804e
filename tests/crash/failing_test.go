package crash

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func (s *sweep) stalledFile() string { return s.faultFile() + ".stalled" }

func (s *sweep) brokenFile() string { return s.faultFile() + ".broken" }

// breakStep makes a step fail with EIO, for as long as brokenFile is there.
func (s *sweep) breakStep(step string) {
	require.NoError(s, os.WriteFile(s.brokenFile(), []byte(step), 0o600))
}

func TestCopyThatMeetsAnIOErrorIsNotTakenForDamaged(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		s := newSweep(t, rig.FreezeLoop, rig.XFS)
		s.reach(created)
		kept := s.v.Snapshot()
		s.breakStep("mount xfs")
		for _, copyIt := range []func() error{s.v.PlanSnapshot().Take, s.v.PlanClone(s.v.Size).Create, kept.PlanRestore(s.v.Size).Create} {
			rig.RequireCode(t, copyIt(), codes.FailedPrecondition, "the copy was discarded", "I/O error")
		}
		require.Len(t, s.d.Pool.Stored(t), 2)
	})
}

func TestLastingFailureDoesNotFreezeAtEveryRetry(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		s := newSweep(t, rig.FreezeLoop, rig.XFS)
		s.reach(published)
		s.breakStep("sync image")
		for i, copyIt := range []func() error{s.v.PlanSnapshot().Take, s.v.PlanClone(s.v.Size).Create} {
			for range 5 {
				require.ErrorContains(t, copyIt(), "input/output error")
			}
			require.Equal(t, 2*(i+1), strings.Count(s.d.Log(), "held a volume's writes"))
		}
	})
}

func TestLastingFailureOfABackgroundCopyIsReported(t *testing.T) {
	lab.Run(t, rig.ThickLVM.Name, lab.LVM, func(t *testing.T) {
		s := newSweep(t, rig.ThickLVM, rig.Block)
		s.reach(published)
		s.breakStep("copy")
		snapshot := s.v.PlanSnapshot()
		require.ErrorContains(t, snapshot.Finish(), "its copy failed and will be tried again: copy: input/output error")
		require.NotEmpty(t, snapshot.ID, "without its id, it could not be deleted")
		rig.WriteRecords(t, s.v.Target, 2*s.records)
		require.NoError(t, os.Remove(s.brokenFile()))
		require.NoError(t, snapshot.Finish())
		require.Equal(t, s.records, rig.RequirePrefix(t, s.d.Pool.PathOf(snapshot.ID), s.records))
	})
}

func TestCopyStopsWhenAnotherProgramTakesItsRoom(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		host := rig.HostFilesystem(t, rig.XFS, 512*mib)
		s := &sweep{T: t, d: rig.NewDriver(t, rig.ThinLoop.LoopPool(host, "overcommit=3,reserve=25%"))}
		s.d.Binary, s.d.Env = faultyDriver.Path(), []string{"HEADROOM_FAULT=" + s.faultFile()}
		source := s.d.Start().Create(rig.Block, 64*mib)
		rig.WriteRecords(t, source.Path(), 64<<8)
		result := s.holdAt("unshare image", source.PlanClone(source.Size).Create)
		stat := rig.Statfs(t, host)
		rig.Run(t, "fallocate", "--length", fmt.Sprint(int64(stat.Bavail)*stat.Frsize-100*mib), host+"/other")
		s.disarm()
		rig.RequireCode(t, <-result, codes.ResourceExhausted, "can really spare only")
	})
}

func TestCopiesTakeTurns(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		s := newSweep(t, rig.FreezeLoop, rig.Block)
		s.reach(created)
		snapshot := s.v.Snapshot()
		require.NoError(t, os.WriteFile(s.stalledFile(), []byte("copy"), 0o600))
		var (
			restores [12]*rig.Volume
			results  [len(restores)]error
			calling  sync.WaitGroup
		)
		ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
		defer cancel()
		for i := range restores {
			restores[i] = snapshot.PlanRestore(s.v.Size)
			restores[i].Context = ctx
			calling.Go(func() { results[i] = restores[i].Create() })
		}
		calling.Wait()
		require.Equal(t, len(restores)-4, strings.Count(fmt.Sprint(results), "waits for its turn"), results)
		require.LessOrEqual(t, len(s.d.Pool.Stored(t)), 2+4)
		require.NoError(t, os.Remove(s.stalledFile()))
		for _, v := range restores {
			v.Context = t.Context()
			rig.RequireRecords(t, v.Made().Path(), s.records)
		}
	})
}

func TestUnwantedCopyEnds(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		s := newSweep(t, rig.FreezeLoop, rig.Block)
		s.reach(created)
		finished, clone := s.v.PlanClone(s.v.Size).Made(), s.v.PlanClone(s.v.Size)
		result := s.holdAt("copy", clone.Create)
		unwanted := *clone
		unwanted.Context = metadata.AppendToOutgoingContext(t.Context(), driver.UnwantedKey, "true")
		time.AfterFunc(time.Second, func() { _ = os.Remove(s.faultFile()) })
		rig.RequireCode(t, unwanted.Create(), codes.FailedPrecondition, "its claim was deleted")
		rig.RequireCode(t, <-result, codes.Aborted)
		finished.Context = unwanted.Context
		require.NoError(t, finished.Create(), "one that is finished is left to its reclaim policy")
		require.Len(t, s.d.Pool.Stored(t), 2)
	})
}

func TestCopyOfAStoppedVolumeIsRefusedIfAnotherProgramWrites(t *testing.T) {
	for _, c := range []struct {
		kind rig.Kind
		step string
	}{{rig.FreezeLoop, "attach loop device"}, {rig.ThickLVM, "copy while idle"}} {
		lab.Run(t, c.kind.Name, c.kind.Need(), func(t *testing.T) {
			s := newSweep(t, c.kind, rig.Block)
			if !c.kind.LVM {
				// With this much data, the copy mounts its source to ask which blocks are free.
				s.v = foresee(t, s.d, s.d.Plan(rig.XFS, 400*mib)).Made().Mount()
				rig.WriteRecords(t, s.v.DataPath(), 160<<8)
				s.v.Unmount()
			} else {
				s.reach(created)
			}
			result := s.holdAt(c.step, s.v.PlanClone(s.v.Size).Create)
			rig.Run(t, "dd", "if=/dev/urandom", "of="+s.v.Path(), "bs=4k", "count=1", "seek=1000", "conv=notrunc,fsync", "status=none")
			s.disarm()
			rig.RequireCode(t, <-result, codes.FailedPrecondition, "would be torn")
		})
	}
}
