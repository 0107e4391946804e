package crash

import (
	"cmp"
	"context"
	"flag"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

var seed = flag.Uint64("seed", 0, "the seed of the random test and the power cuts; 0 is 1 with -short, and otherwise the time")

func newRandom(t *testing.T) *rand.Rand {
	t.Helper()
	chosen := cmp.Or(*seed, uint64(time.Now().UnixNano()))
	if testing.Short() {
		chosen = cmp.Or(*seed, 1)
	}
	t.Logf("-seed %d", chosen)
	return rand.New(rand.NewPCG(chosen, 0))
}

// model is what must be true of one volume.
type model struct {
	v       *rig.Volume
	state   state
	records int64
	// size is the largest that was acknowledged.
	size int64
}

// call is one call: across the boundary above the state "below", or a growth.
type call struct {
	below  state
	upward bool
	growTo int64
	// cancelAfter is 0 for a call that is left to finish.
	cancelAfter time.Duration
	err         error
}

const randomPool = 4 * gib

func TestRandomCalls(t *testing.T) {
	for _, kind := range rig.Kinds {
		if testing.Short() && kind.LVM {
			continue
		}
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) {
			random, d := newRandom(t), rig.NewDriver(t, kind.NewPool(t, randomPool).With("growth-reserve=0"))
			// tempo is about as long as a call takes.
			rounds, tempo, holds := 40, 500*time.Millisecond, contents
			if !lab.InGuest() {
				d.Binary, d.Env = racingDriver.Path(), []string{"GORACE=halt_on_error=1 atexit_sleep_ms=0"}
				rounds, tempo, holds = 300, 20*time.Millisecond, []string{rig.XFS, rig.Block, rig.XFS, rig.Block}
			}
			if testing.Short() {
				rounds /= 3
			}
			d.Start()
			var models []*model
			for _, content := range holds {
				models = append(models, &model{v: foresee(t, d, d.Plan(content, smallest[content]))})
			}
			for range rounds {
				playRound(t, d, random, tempo, models)
			}
			for _, m := range models {
				move(t, m.v, max(m.state, created), created)
				if m.state != absent {
					m.v.Fsck()
				}
				require.NoError(t, m.v.Delete())
			}
			d.RequireNothingHeld()
			requireAccountsAddUp(t, d, randomPool)
		})
	}
}

func (m *model) pick(random *rand.Rand, tempo time.Duration) []call {
	calls := make([]call, 1+random.IntN(3))
	for i := range calls {
		c := &calls[i]
		switch choice := random.IntN(10); {
		case i > 0 && choice < 3:
			*c = calls[i-1]
		case choice < 5 && m.state < published:
			c.below, c.upward = m.state, true
		case choice < 7 && m.state > absent:
			c.below = m.state - 1
		case choice < 9:
			c.growTo = max(m.size, m.v.Size) + random.Int64N(8*mib) - mib
		default:
			c.below, c.upward = state(random.IntN(3)), random.IntN(2) == 0
		}
		if random.IntN(12) == 0 {
			c.cancelAfter = 1 + time.Duration(random.Int64N(int64(tempo)))
		}
	}
	return calls
}

func (c *call) send(v rig.Volume) {
	if c.cancelAfter > 0 {
		var cancel context.CancelFunc
		v.Context, cancel = context.WithTimeout(v.Context, c.cancelAfter)
		defer cancel()
	}
	switch {
	case c.growTo > 0:
		_, c.err = v.Expand(c.growTo)
	case c.upward:
		c.err = up[c.below](&v)
	default:
		c.err = down[c.below](&v)
	}
}

func playRound(t *testing.T, d *rig.Driver, random *rand.Rand, tempo time.Duration, models []*model) {
	t.Helper()
	var (
		running   sync.WaitGroup
		rounds    [][]call
		cancelled bool
	)
	for _, m := range models {
		calls := m.pick(random, tempo)
		for i := range calls {
			cancelled = cancelled || calls[i].cancelAfter > 0
			running.Go(func() { calls[i].send(*m.v) })
		}
		rounds = append(rounds, calls)
	}
	killed, killAfter := random.IntN(6) == 0, time.Duration(random.Int64N(int64(tempo)))
	if killed {
		time.Sleep(killAfter)
		d.Signal(syscall.SIGKILL)
	}
	running.Wait()
	if cancelled && !killed {
		// This waits for the calls that outlive their callers.
		require.Zero(t, d.Signal(syscall.SIGTERM))
	}
	require.NotContains(t, d.Log(), "DATA RACE")
	if cancelled || killed {
		d.Restart()
	}
	for i, m := range models {
		m.check(t, rounds[i], killed)
	}
}

// check compares the machine with all that the calls of one round, in any order, could have led to.
func (m *model) check(t *testing.T, calls []call, killed bool) {
	t.Helper()
	now := observe(t, m.v)
	sent := func(below state, upward bool) bool {
		return slices.ContainsFunc(calls, func(c call) bool { return c.growTo == 0 && c.below == below && c.upward == upward })
	}
	for below := min(now, m.state); below < max(now, m.state); below++ {
		require.True(t, sent(below, now > m.state), "it went from %s to %s after %+v", m.state, now, calls)
	}
	renewed := now == absent || sent(absent, false) && sent(absent, true)
	allowed := []codes.Code{codes.OK, codes.Aborted, codes.NotFound, codes.FailedPrecondition, codes.DeadlineExceeded}
	for _, c := range calls {
		if code := status.Code(c.err); !killed && (c.cancelAfter == 0 || code != codes.Canceled) {
			require.Contains(t, allowed, code, "%+v", c)
		}
		switch {
		case c.err != nil:
		case c.growTo > 0:
			m.size = max(m.size, c.growTo)
		case !sent(c.below, !c.upward):
			require.Equal(t, c.upward, now > c.below, "it is %s after %+v", now, calls)
		}
	}
	if m.state = now; renewed {
		m.records, m.size = 0, 0
	}
	if now != absent {
		require.GreaterOrEqual(t, rig.Length(t, m.v.Path()), m.size)
	}
	if now == published {
		if m.records > 0 {
			rig.RequireRecords(t, m.v.DataPath(), m.records)
		}
		m.records++
		rig.WriteRecords(t, m.v.DataPath(), m.records)
	}
}
