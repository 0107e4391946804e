package pool

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/errs"
)

const (
	// refreshEvery bounds how long a change made outside the driver goes unreported.
	refreshEvery = 20 * time.Second
	reopenEvery  = 5 * time.Second
)

// Opener opens one pool and makes it ready for calls.
type Opener func(context.Context, Spec) (*Pool, error)

// Set is the pools of a node, each open or unavailable. One that hangs delays no other.
type Set struct {
	members []*member
	cancel  context.CancelFunc
	tending sync.WaitGroup
}

type member struct {
	spec  Spec
	state atomic.Pointer[State]
}

// State is an open Pool, or why it is not.
type State struct {
	Spec Spec
	Pool *Pool
	Err  error
}

// Start opens the pools and keeps them fresh, retrying those that fail. It returns when each has
// been tried, or after patience.
func Start(ctx context.Context, specs []Spec, open Opener, patience time.Duration) *Set {
	s := &Set{}
	waiting, stopWaiting := context.WithTimeout(ctx, patience)
	defer stopWaiting()
	ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	tried := make(chan struct{}, len(specs))
	for _, spec := range specs {
		m := &member{spec: spec}
		m.state.Store(&State{Spec: spec, Err: fmt.Errorf("pool %q has not finished opening: check its disks", spec.Name)})
		s.members = append(s.members, m)
		s.tending.Go(func() { m.tend(ctx, open, tried) })
	}
	for range specs {
		select {
		case <-tried:
		case <-waiting.Done():
		}
	}
	return s
}

func (m *member) tend(ctx context.Context, open Opener, tried chan<- struct{}) {
	slow := time.AfterFunc(reopenEvery, func() { slog.Warn("the pool is slow to open: a disk may not answer", "pool", m.spec.Name) })
	p, err := open(ctx, m.spec)
	slow.Stop()
	m.state.Store(&State{m.spec, p, err})
	tried <- struct{}{}
	for p == nil {
		if !sleep(ctx, reopenEvery) {
			return
		}
		p, err = open(ctx, m.spec)
		if before := m.state.Swap(&State{m.spec, p, err}); err == nil {
			slog.Info("the pool is available", "pool", m.spec.Name)
		} else if err.Error() != before.Err.Error() {
			slog.Warn("the pool is still unavailable", "pool", m.spec.Name, "error", err)
		}
	}
	for sleep(ctx, refreshEvery) {
		if err := p.Refresh(ctx); err != nil {
			slog.Warn("cannot refresh the pool", "pool", m.spec.Name, "error", err)
		}
	}
}

func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(wait.Jitter(duration, 0.2)):
		return true
	}
}

// States returns every pool, in the order in which they were given.
func (s *Set) States() []State {
	states := make([]State, len(s.members))
	for i, m := range s.members {
		states[i] = *m.state.Load()
	}
	return states
}

// Available returns the pools that are open.
func (s *Set) Available() (pools []*Pool) {
	for _, state := range s.States() {
		if state.Pool != nil {
			pools = append(pools, state.Pool)
		}
	}
	return pools
}

// Named returns the pool with that name.
func (s *Set) Named(name string) (*Pool, error) {
	var names []string
	for _, state := range s.States() {
		switch {
		case state.Spec.Name != name:
			names = append(names, state.Spec.Name)
		case state.Err != nil:
			return nil, errs.Unavailable.Errorf("%w", state.Err)
		default:
			return state.Pool, nil
		}
	}
	return nil, errs.NoPool.Errorf("there is no pool %.63q: set the parameter pool to one of [%s], or add the pool", name, strings.Join(names, " "))
}

// WithID returns the pool with that UUID. An unknown one is unavailable, not
// missing: its disk may come back, so its volumes must not count as deleted.
func (s *Set) WithID(id string) (*Pool, error) {
	var closed strings.Builder
	for _, state := range s.States() {
		if state.Err != nil {
			closed.WriteString("; " + state.Err.Error())
		} else if state.Pool.ID() == id {
			return state.Pool, nil
		}
	}
	return nil, errs.Unavailable.Errorf("its pool %s is not open here: bring back the disk and its pool setting%s", id, closed.String())
}

// Close closes every pool.
func (s *Set) Close() (err error) {
	s.cancel()
	s.tending.Wait()
	for _, p := range s.Available() {
		err = errors.Join(err, p.Close())
	}
	return err
}
