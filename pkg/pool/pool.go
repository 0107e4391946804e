// Package pool turns pool settings into open backends, and hands out their space.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/backend/loopfile"
	"github.com/headroom-csi/headroom/pkg/backend/lvm"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
)

// Pool is an open backend with its name and its reservations.
type Pool struct {
	backend.Backend
	Spec Spec

	// shared, if set, is used in place of own.
	own    ledger
	shared *ledger
	// closed, if set, is why the node can serve no new volume from the pool.
	closed atomic.Pointer[string]
}

func (p *Pool) ledger() *ledger { return cmp.Or(p.shared, &p.own) }

// CloseToNew gives a reason to make no new volume, or with "" withdraws it.
func (p *Pool) CloseToNew(reason string) { p.closed.Store(&reason) }

// Space is the backend's, with the reason that CloseToNew gave.
func (p *Pool) Space() (backend.Space, error) {
	space, err := p.Backend.Space()
	if reason := p.closed.Load(); reason != nil {
		space.Closed = cmp.Or(space.Closed, *reason)
	}
	return space, err
}

// Open opens the backend that a spec describes. state is the node's state directory.
func Open(ctx context.Context, spec Spec, state *os.Root) (*Pool, error) {
	if spec.Type == LVM {
		group, err := lvm.Open(ctx, lvm.Config{Group: spec.Group, ThinPool: spec.ThinPool, Overcommit: spec.Overcommit, State: state})
		if err != nil {
			return nil, fmt.Errorf("pool %q: %w", spec.Name, err)
		}
		return &Pool{Backend: group, Spec: spec}, nil
	}
	files, err := loopfile.Open(ctx, loopfile.Config{
		Dir: spec.Dir, Size: spec.Size, Reserve: spec.Reserve, Thin: spec.Thin, Overcommit: spec.Overcommit, State: state,
	})
	if err != nil {
		return nil, fmt.Errorf("pool %q: %w", spec.Name, err)
	}
	return &Pool{Backend: files, Spec: spec, shared: ledgerOf(files.Filesystem())}, nil
}

// Purpose is what space is wanted for.
type Purpose int

// A new volume may not take the pool's growth reserve; a growth may.
const (
	ForNewVolume Purpose = iota
	ForGrowth
)

// ShortError says that a pool lacks the space. It is of the kind errs.NoSpace.
type ShortError struct {
	// Room is the most that the pool could give.
	Room int64
	// Why, if set, says what holds the rest back.
	Why string
}

func (e *ShortError) Error() string { return "the pool has room for " + size.Format(e.Room) }
func (e *ShortError) Unwrap() error { return errs.NoSpace }

func (p *Pool) usable(space backend.Space, purpose Purpose) int64 {
	switch {
	case purpose == ForGrowth:
		return space.Free
	case space.Closed != "":
		// Not even what is being wiped is worth waiting for.
		return -space.Returning
	}
	return space.Free - p.Spec.GrowthReserve.Of(space.Total)
}

// Room returns the most that a call could take now.
func (p *Pool) Room(purpose Purpose) (int64, error) {
	space, err := p.Space()
	p.ledger().mu.Lock()
	defer p.ledger().mu.Unlock()
	return size.RoundDown(p.usable(space, purpose)-p.ledger().reserved, p.Granule()), err
}

// Take runs take, which uses bytes of the pool, once they are certain to be there.
// It waits for space that is being wiped or that other calls may not need.
func (p *Pool) Take(ctx context.Context, bytes int64, purpose Purpose, take func() error) error {
	if bytes <= 0 {
		return take()
	}
	if err := p.reserve(ctx, bytes, purpose); err != nil {
		return err
	}
	err := take()
	p.ledger().mu.Lock()
	p.ledger().reserved -= bytes
	p.ledger().mu.Unlock()
	// Something outside the driver took the space first.
	if errors.Is(err, errs.NoSpace) && p.Refresh(ctx) == nil {
		if space, spaceErr := p.Space(); spaceErr == nil {
			return p.shortOf(space, bytes, purpose)
		}
	}
	return err
}

// Await is Take for a caller that only wants to know that the space is there.
func (p *Pool) Await(ctx context.Context, bytes int64, purpose Purpose) error {
	return p.Take(ctx, bytes, purpose, func() error { return nil })
}

func (p *Pool) reserve(ctx context.Context, bytes int64, purpose Purpose) error {
	granted, err := p.tryReserve(bytes, purpose)
	if granted {
		return nil
	}
	// An administrator may have just added space, or brought a disk back.
	if err != nil {
		if err := p.Refresh(ctx); err != nil {
			return err
		}
	}
	err = wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(context.Context) (bool, error) {
		return p.tryReserve(bytes, purpose)
	})
	if wait.Interrupted(err) {
		return fmt.Errorf("waiting for deleted volumes to be wiped: %w", err)
	}
	return err
}

// tryReserve returns neither true nor an error if the space may yet come.
func (p *Pool) tryReserve(bytes int64, purpose Purpose) (bool, error) {
	p.ledger().mu.Lock()
	defer p.ledger().mu.Unlock()
	space, err := p.Space()
	if err != nil {
		return false, err
	}
	switch usable := p.usable(space, purpose); {
	case bytes <= usable-p.ledger().reserved:
		p.ledger().reserved += bytes
		return true, nil
	case bytes <= usable+space.Returning:
		return false, nil
	}
	return false, p.shortOf(space, bytes, purpose)
}

func (p *Pool) shortOf(space backend.Space, bytes int64, purpose Purpose) error {
	room := min(p.usable(space, purpose)+space.Returning, bytes-1)
	short := &ShortError{Room: size.RoundDown(room, p.Granule()), Why: space.Shortage}
	if purpose == ForNewVolume && bytes <= space.Free+space.Returning {
		short.Why = cmp.Or(space.Closed, "the rest is its growth-reserve")
	}
	return short
}
