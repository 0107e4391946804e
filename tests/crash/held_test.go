package crash

import (
	"bytes"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/pkg/backend/lvm"
	"github.com/headroom-csi/headroom/tests/docs"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

// holdAt runs a call in the background, and returns when the driver waits before a step. disarm lets it go on.
func (s *sweep) holdAt(step string, call func() error) <-chan error {
	require.NoError(s, os.WriteFile(s.faultFile(), []byte("hold "+step), 0o600))
	result := make(chan error, 1)
	go func() { result <- call() }()
	rig.Eventually(s, "the driver is at "+step, func() bool { _, fired := s.fired(); return fired })
	return result
}

func (s *sweep) startWatchdog() {
	watchdog := exec.CommandContext(s.Context(), lab.Driver.Path(), "watchdog", "--state-dir", s.d.StateDir(), "--pool", s.d.Pool.Settings)
	watchdog.Stderr = s.Output()
	require.NoError(s, watchdog.Start())
	s.Cleanup(func() { _ = watchdog.Wait() })
}

func (s *sweep) requireHeld(writer rig.Writer) {
	time.Sleep(300 * time.Millisecond)
	before := writer.Acknowledged()
	time.Sleep(300 * time.Millisecond)
	require.Equal(s, before, writer.Acknowledged(), "the writer is not held, so this shows nothing")
}

func TestNoFreezeOutlivesTheDriver(t *testing.T) {
	const frozenStep = "work under a freeze"
	for name, rescue := range map[string]func(*sweep){
		"by the watchdog": func(s *sweep) { s.d.Kill(); s.startWatchdog() },
		"at start":        func(s *sweep) { s.d.Restart() },
		"by hand": func(s *sweep) {
			s.d.Kill()
			rig.Run(s, "env", "STAGING="+s.v.Staging, "sh", "-ec", docs.Block(s, "docs/snapshots.md", "fsfreeze --unfreeze"))
		},
		"by the watchdog of a stopped driver": func(s *sweep) { s.d.Send(syscall.SIGSTOP); s.startWatchdog() },
		"by a driver whose copy hangs":        func(*sweep) {},
	} {
		lab.Run(t, name, 0, func(t *testing.T) {
			t.Parallel()
			s := newSweep(t, rig.FreezeLoop, rig.XFS, "--freeze-limit", "4s")
			s.reach(published)
			writer, snapshot := rig.StartWriter(t, s.v.DataPath()), foreseeSnapshot(s.v)
			result := s.holdAt(frozenStep, snapshot.Take)
			s.requireHeld(writer)
			rescue(s)
			writer.Advance()

			s.disarm()
			s.d.Send(syscall.SIGCONT)
			require.Error(t, <-result, "a copy whose freeze ended early is torn")
			s.d.Restart()
			require.Nil(t, snapshot.Listed())
			s.records = max(s.records, writer.Stop())
			s.check(false)
		})
	}
}

func TestCopyIsDiscardedIfSomeoneThaws(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		s := newSweep(t, rig.FreezeLoop, rig.XFS, "--freeze-limit", "10m")
		s.reach(published)
		result := s.holdAt("work under a freeze", s.v.PlanSnapshot().Take)
		rig.Run(t, "fsfreeze", "--unfreeze", s.v.Target)
		s.disarm()
		rig.RequireCode(t, <-result, codes.Aborted, "something else thawed")
		s.check(false)
	})
}

// killWhileSuspended kills the driver, and its lvm command while that holds the volume, as the end of a container would.
func (s *sweep) killWhileSuspended(call func() error) (caught bool) {
	device, err := filepath.EvalSymlinks(s.v.Path())
	require.NoError(s, err)
	var stat unix.Stat_t
	require.NoError(s, unix.Stat(device, &stat))
	suspended := rig.Must(os.Open("/sys/block/dm-" + strconv.Itoa(int(unix.Minor(stat.Rdev))) + "/dm/suspended"))(s)
	defer suspended.Close()
	result := make(chan error, 1)
	go func() { result <- call() }()
	var children []int
	for flag, looked := []byte{0}, (time.Time{}); len(result) == 0; {
		if time.Since(looked) > 50*time.Millisecond {
			children, looked = s.d.Children(), time.Now()
		}
		if rig.Must(suspended.ReadAt(flag, 0))(s); flag[0] == '1' {
			s.d.KillWithChildren(children)
			break
		}
	}
	s.Logf("the call ended with: %v", <-result)
	time.Sleep(time.Second)
	return len(lvm.Suspended(s.d.Pool.Group)) > 0
}

func TestNoSuspensionOutlivesTheDriver(t *testing.T) {
	if testing.Short() {
		t.Skip("catching lvcreate takes many tries in a guest; `make crash` runs this")
	}
	rescues := map[string]func(*sweep){
		"by the watchdog": (*sweep).startWatchdog,
		"at start":        func(s *sweep) { s.d.Start() },
		"by hand": func(s *sweep) {
			rig.Run(s, "env", "VOLUME="+strings.TrimPrefix(s.v.Path(), "/dev/"), "sh", "-ec", docs.Block(s, "docs/snapshots.md", "lvchange --refresh"))
		},
	}
	for _, kind := range []rig.Kind{rig.ThickLVM, rig.ThinLVM} {
		for name, rescue := range rescues {
			lab.Run(t, kind.Name+"/"+name, lab.Disposable, func(t *testing.T) {
				s := newSweep(t, kind, rig.Ext4)
				s.reach(published)
				writer, snapshot := rig.StartWriter(t, s.v.DataPath()), foreseeSnapshot(s.v)
				for tries := 0; !s.killWhileSuspended(snapshot.Take); tries++ {
					require.Less(t, tries, 40, "lvcreate was never caught")
					s.d.Restart()
					require.NoError(t, snapshot.Delete())
				}
				s.requireHeld(writer)
				rescue(s)
				writer.Advance()

				s.d.Restart()
				acknowledged := writer.Acknowledged()
				require.NoError(t, snapshot.Finish())
				s.records = max(s.records, writer.Stop())
				restored := snapshot.PlanRestore(s.v.Size).Made()
				restored.Fsck()
				rig.RequirePrefix(t, restored.Mount().DataPath(), acknowledged)
				restored.Unmount()
				require.NoError(t, restored.Delete())
				require.NoError(t, snapshot.Delete())
				s.check(false)
			})
		}
	}
}

func TestThickSnapshotIsCopiedInTheBackground(t *testing.T) {
	lab.Run(t, "lvm", lab.LVM, func(t *testing.T) {
		s := newSweep(t, rig.ThickLVM, rig.Block)
		s.reach(published)
		s.records = s.v.Size / records.Size
		rig.WriteRecords(t, s.v.Target, s.records)
		snapshot, halfWay := s.v.PlanSnapshot(), s.v.PlanSnapshot()
		require.NoError(t, <-s.holdAt("copy", snapshot.Take))
		require.False(t, snapshot.Last.GetReadyToUse())
		require.False(t, snapshot.Listed().GetReadyToUse())
		taken := snapshot.Last.GetCreationTime().AsTime()

		rig.RequireCode(t, snapshot.PlanRestore(s.v.Size).Create(), codes.Aborted, "not ready")
		first := s.v.Size
		s.v.Grow(3 * first)
		s.v.RequireSeen()
		require.NoError(t, os.WriteFile(s.v.Target, bytes.Repeat([]byte{1}, int(s.v.Size)), 0))
		s.reach(created)
		rig.RequireCode(t, s.v.Delete(), codes.Aborted, "being copied")

		s.d.Kill()
		s.disarm()
		s.d.Pool.Run(t, "vgchange", "--activate", "n", s.d.Pool.Group)
		s.d.Start()
		rig.Eventually(t, "it goes on unasked", func() bool { return snapshot.Listed().GetReadyToUse() })
		require.Equal(t, taken, snapshot.Listed().GetCreationTime().AsTime())
		rig.RequireRecords(t, s.d.Pool.PathOf(snapshot.ID), s.records)
		require.Equal(t, first, rig.Length(t, s.d.Pool.PathOf(snapshot.ID)))

		require.NoError(t, <-s.holdAt("copy", halfWay.Take))
		time.AfterFunc(time.Second, func() { _ = os.Remove(s.faultFile()) })
		for _, remove := range []func() error{halfWay.Delete, snapshot.Delete, s.v.Delete} {
			require.NoError(t, remove())
		}
		requireAccountsAddUp(t, s.d, sweepPool)
		require.False(t, s.diskHolds(1000, 128*mib), "the old blocks in LVM's snapshot were not wiped")
	})
}

func TestRestoreOutlivesItsCall(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		s := newSweep(t, rig.FreezeLoop, rig.XFS)
		s.reach(published)
		snapshot := s.v.Snapshot()
		restored := foresee(t, s.d, snapshot.PlanRestore(400*mib))
		ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
		defer cancel()
		restored.Context = ctx
		rig.RequireCode(t, <-s.holdAt("copy", restored.Create), codes.Aborted, "copied, and that goes on")
		restored.Context = t.Context()
		require.Equal(t, absent, observe(t, restored), "a half-made volume is invisible")
		rig.RequireCode(t, snapshot.Delete(), codes.FailedPrecondition, "being restored")

		time.AfterFunc(200*time.Millisecond, func() { _ = os.Remove(s.faultFile()) })
		rig.RequireRecords(t, restored.Made().Mount().DataPath(), s.records)
		require.Equal(t, 2, strings.Count(s.d.Log(), "created volume"), "the source, and one restore")
		require.NoError(t, snapshot.Delete())
	})
}

// Nothing can hold the writer of a raw block volume, so its copy counts only if no write came.
func TestBlockVolumeInUseIsCopiedOnlyWhileIdle(t *testing.T) {
	lab.Run(t, rig.FreezeLoop.Name, 0, func(t *testing.T) {
		s := newSweep(t, rig.FreezeLoop, rig.Block)
		s.reach(published)
		rig.RequirePrefix(t, s.v.PlanClone(s.v.Size).Made().Mount().Target, s.records)

		for _, copyIt := range []func() error{s.v.PlanSnapshot().Take, s.v.PlanClone(s.v.Size).Create} {
			result := s.holdAt("copy while idle", copyIt)
			rig.WriteRecords(t, s.v.Target, 1)
			s.disarm()
			rig.RequireCode(t, <-result, codes.FailedPrecondition, "being written to", "stop its pods", "LVM pool")
		}
		require.Len(t, s.d.Pool.Stored(t), 2)

		device := rig.Run(t, "losetup", "--noheadings", "--output=NAME", "--associated", s.v.Path())
		require.NoError(t, os.WriteFile("/sys/block/"+filepath.Base(device)+"/queue/iostats", []byte("0"), 0))
		rig.RequireCode(t, s.v.PlanSnapshot().Take(), codes.FailedPrecondition, "does not count")
	})
}

func TestFreezeThatBeginsJustBeforeAGrowth(t *testing.T) {
	lab.Run(t, rig.XFS, 0, func(t *testing.T) {
		s := newSweep(t, rig.ThickLoop, rig.XFS)
		s.reach(published)
		s.v.Size *= 2
		result := s.holdAt("grow xfs", func() error { return expand(0)(s.v) })
		rig.Run(t, "fsfreeze", "--freeze", s.v.Target)
		s.disarm()
		rig.RequireCode(t, <-result, codes.Aborted, "frozen")
		s.v.Size *= 2
		rig.RequireCode(t, expand(0)(s.v), codes.Aborted, "frozen")
		require.NoError(t, s.v.Unpublish(), "the pod can end")
		rig.Run(t, "fsfreeze", "--unfreeze", s.v.Staging)
		rig.Eventually(t, "it has grown", func() bool { return expand(0)(s.v) == nil && s.v.Publish() == nil })
		s.v.RequireSeen()
	})
}

func TestVolumeThatIsWipedInPlaceIsNotHandedOut(t *testing.T) {
	lab.Run(t, rig.ThickLVM.Name, lab.LVM, func(t *testing.T) {
		s := newSweep(t, rig.ThickLVM, rig.Block)
		program := rig.Must(exec.LookPath("lvm"))(t)
		s.reach(created)
		// This lvm finds no room in the metadata for a longer name.
		script := "#!/bin/sh\n[ $1 != lvrename ] || { echo exceeds maximum metadata size >&2; exit 5; }\nexec " + program + ` "$@"`
		require.NoError(t, os.WriteFile(filepath.Join(s.d.Dir, "lvm"), []byte(script), 0o700))
		s.d.Env = append(s.d.Env, "PATH="+s.d.Dir+":"+os.Getenv("PATH"))
		s.d.Restart()
		result := s.holdAt("lvm lvremove", s.v.Delete)
		s.d.Kill()
		require.Error(t, <-result)
		s.disarm()
		s.d.Start()
		rig.RequireCode(t, s.v.Stage(), codes.FailedPrecondition, "partly wiped")
		require.NoError(t, s.v.Delete())
		require.Empty(t, s.d.Pool.Stored(t))
	})
}
