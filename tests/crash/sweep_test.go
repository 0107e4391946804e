package crash

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

// operation is one case of the sweep: a call that takes a volume from one state to another.
type operation struct {
	name           string
	from, to       state
	call, opposite func(*rig.Volume) error
	// grows says that the call is to a larger size, which is then the volume's Size.
	grows bool
}

const growthStep = 4 * mib

func expand(less int64) func(*rig.Volume) error {
	return func(v *rig.Volume) error {
		pending, err := v.Expand(v.Size - less)
		if pending {
			return errors.New("the filesystem was left ungrown")
		}
		return err
	}
}

var operations = []operation{
	{name: "create", from: absent, to: created, call: up[absent], opposite: down[absent]},
	{name: "stage", from: created, to: staged, call: up[created], opposite: down[created]},
	{name: "publish", from: staged, to: published, call: up[staged], opposite: down[staged]},
	{name: "grow mounted", from: published, to: published, call: expand(0), opposite: expand(growthStep), grows: true},
	{name: "unpublish", from: published, to: staged, call: down[staged], opposite: up[staged]},
	{name: "unstage", from: staged, to: created, call: down[created], opposite: up[created]},
	{name: "grow unmounted", from: created, to: created, call: expand(0), opposite: expand(growthStep), grows: true},
	{name: "delete and wipe", from: created, to: absent, call: down[absent], opposite: up[absent]},
}

// interruption is what happens at the step, and what is sent afterwards.
type interruption struct {
	mode              string
	restart, opposite bool
}

var interruptions = []interruption{
	{mode: "fail"},
	{mode: "fail", restart: true},
	{mode: "fail", restart: true, opposite: true},
	{mode: "kill", restart: true},
	{mode: "kill", restart: true, opposite: true},
}

const sweepPool = 2 * gib

// sweep is one volume that is taken through every interruption.
type sweep struct {
	*testing.T
	d     *rig.Driver
	v     *rig.Volume
	state state
	// records is how many the volume must hold.
	records int64
}

func TestSweep(t *testing.T) {
	var points atomic.Int64
	t.Cleanup(func() { t.Logf("swept %d points", points.Load()) })
	for _, kind := range rig.Kinds {
		for _, content := range contents {
			if testing.Short() && (kind.LVM || kind.Thin && content != rig.Block) {
				continue
			}
			// Only a growth of ext4 may need a guest, which is slow.
			for name, grows := range map[string]bool{"mounts": false, "growth": true} {
				need, ways := kind.Need(), interruptions
				if grows {
					need = kind.Need(content)
				}
				if testing.Short() && need != 0 {
					ways = []interruption{{mode: "kill", restart: true}}
				}
				lab.Run(t, kind.Name+"/"+content+"/"+name, need, func(t *testing.T) {
					t.Parallel()
					s := newSweep(t, kind, content)
					for _, op := range operations {
						if op.grows == grows {
							points.Add(everyPoint(s, op.name, ways, func(how interruption, step int) (string, bool) { return s.interrupt(op, how, step) }))
						}
					}
				})
			}
		}
	}
}

func newSweep(t *testing.T, kind rig.Kind, content string, flags ...string) *sweep {
	t.Helper()
	d := rig.NewDriver(t, kind.NewPool(t, sweepPool).With("growth-reserve=0"), flags...)
	s := &sweep{T: t, d: d}
	d.Binary, d.Env = faultyDriver.Path(), []string{"HEADROOM_FAULT=" + s.faultFile()}
	s.v = foresee(t, d.Start(), d.Plan(content, smallest[content]))
	return s
}

func (s *sweep) faultFile() string { return filepath.Join(s.d.Dir, "fault") }

// fired returns the step at which the fault fired, if it has.
func (s *sweep) fired() (string, bool) {
	text, _ := os.ReadFile(s.faultFile())
	return strings.CutPrefix(string(text), "fired ")
}

// disarm returns the step at which the fault fired, if it has, and keeps it from firing later.
func (s *sweep) disarm() (string, bool) {
	// A step of the background may be writing the file just now.
	step, fired := s.fired()
	rig.Eventually(s, "the fault is gone", func() bool {
		if late, firedLate := s.fired(); firedLate {
			step, fired = late, true
		}
		return os.Remove(s.faultFile()) != nil
	})
	return step, fired
}

// everyPoint interrupts step 0, 1 and on, until the fault no longer fires. It returns the number of points.
func everyPoint(s *sweep, operation string, ways []interruption, interrupt func(interruption, int) (string, bool)) (points int64) {
	var (
		steps []string
		at    string
	)
	defer func() {
		if s.Failed() {
			s.Logf("that was %s, %s, of: %s", operation, at, strings.Join(steps, "; "))
		}
	}()
	for _, how := range ways {
		for step := 0; ; step++ {
			at = fmt.Sprintf("%+v, at step %d", how, step)
			name, fired := interrupt(how, step)
			if !fired {
				require.Positive(s, step, "%s has no step to interrupt", operation)
				break
			}
			if points++; how == ways[0] {
				steps = append(steps, keys.ReplaceAllString(name, "KEY"))
			}
		}
	}
	s.Logf("%s: %s", operation, strings.Join(steps, "; "))
	return points
}

var keys = regexp.MustCompile(`[0-9a-f]{32}`)

func (s *sweep) interrupt(op operation, how interruption, step int) (name string, fired bool) {
	s.reach(op.from)
	acknowledged := s.v.Size
	var writer rig.Writer
	if op.grows {
		s.v.Size += growthStep
	}
	if op.from == published && op.to == published {
		writer = rig.StartWriter(s, s.v.DataPath())
	}

	require.NoError(s, os.WriteFile(s.faultFile(), fmt.Append(nil, how.mode, " ", step), 0o600))
	err := op.call(s.v)
	if err == nil && op.to == absent {
		rig.Eventually(s, "the wipe ends or is interrupted", func() bool { _, fired := s.fired(); return fired || s.isEmpty() })
	}
	name, fired = s.disarm()
	if err == nil {
		// Success must be true, even if a fault was absorbed.
		require.Equal(s, op.to, observe(s, s.v))
		if acknowledged = s.v.Size; op.grows && op.to == published {
			s.v.RequireSeen()
		}
	} else {
		require.True(s, fired, "%v", err)
	}
	if how.restart {
		s.d.Restart()
	}

	s.finish(op, how)
	if s.state != absent {
		require.GreaterOrEqual(s, rig.Length(s, s.v.Path()), acknowledged, "an acknowledged size went back")
	}
	if writer.Writer != nil {
		writer.Advance()
		s.records = max(s.records, writer.Stop())
	}
	s.check(op.grows && !how.opposite)
	return name, fired
}

func (s *sweep) isEmpty() bool {
	response, err := s.d.GetCapacity(s.Context(), nil)
	return err == nil && response.GetAvailableCapacity() == sweepPool
}

// finish sends the second call, which must work at the first try.
func (s *sweep) finish(op operation, how interruption) {
	if observe(s, s.v) == absent {
		require.Contains(s, []state{op.from, op.to}, absent, "the volume is gone")
		s.records = 0
	}
	call, want := op.call, op.to
	if how.opposite {
		call, want = op.opposite, op.from
	}
	require.NoError(s, call(s.v))
	s.state = observe(s, s.v)
	require.Equal(s, want, s.state)
	if s.state == absent {
		s.records = 0
	}
}

// reach brings the volume to a state, with data on it if it exists.
func (s *sweep) reach(want state) {
	if want != absent && s.records == 0 {
		move(s, s.v, s.state, published)
		s.state, s.records = published, 16
		rig.WriteRecords(s, s.v.DataPath(), s.records)
	}
	move(s, s.v, s.state, want)
	if s.state = want; want == absent {
		s.records = 0
		rig.Eventually(s, "the pool is empty", s.isEmpty)
	}
}

// check takes the volume up to read its data, and down to see that it is clean and that nothing leaks.
func (s *sweep) check(mustBeGrown bool) {
	if s.state == absent {
		s.d.RequireNothingHeld()
		requireAccountsAddUp(s, s.d, sweepPool)
		s.requireWiped()
		return
	}
	if s.state == created {
		s.d.RequireNothingHeld()
	}
	if mustBeGrown && s.state == created && s.v.Content != rig.Block {
		require.Equal(s, s.v.Size, s.v.SuperblockSize(), "staging would hide an unfinished growth")
	}
	move(s, s.v, s.state, published)
	if s.records > 0 {
		rig.RequireRecords(s, s.v.DataPath(), s.records)
	}
	move(s, s.v, published, created)
	s.state = created
	s.v.Fsck()
	if mustBeGrown && s.v.Content != rig.Block {
		require.Equal(s, s.v.Size, s.v.SuperblockSize())
	}
	s.d.RequireNothingHeld()
	requireAccountsAddUp(s, s.d, sweepPool, s.v)
	s.v.Size = rig.Length(s, s.v.Path())
}

// requireWiped looks on the disk under a thick group for the first record that a deleted block volume held.
func (s *sweep) requireWiped() {
	if s.d.Pool.Kind != rig.ThickLVM || s.v.Content != rig.Block {
		return
	}
	require.False(s, s.diskHolds(0, 2*mib), "a deleted volume's data is still on the disk")
}

// diskHolds looks for a record in the first bytes of the disk under a group.
func (s *sweep) diskHolds(record, first int64) bool {
	disk := rig.Must(os.Open(s.d.Pool.Devices[0]))(s)
	defer disk.Close()
	start := make([]byte, first)
	rig.Must(disk.ReadAt(start, 0))(s)
	return bytes.Contains(start, records.Record(record))
}
