// Package volume is a volume's life on one node: create, grow, stage, publish and delete.
//
// Every operation compares with the disk and the kernel, never with what it did
// last time. So any call can be repeated, and finishes what a crash left.
package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
)

// Manager holds the volumes of one node.
type Manager struct {
	node  string
	pools *pool.Set
	book  book
	// busy holds, as keys, the backend.Key of each volume that a call is changing.
	busy sync.Map
	// damage maps the backend.Key of a volume that could not be mounted to the reason.
	damage  sync.Map
	changed atomic.Pointer[func(backend.Key)]
}

// Info describes a volume.
type Info struct {
	backend.Volume
	ID   ID
	Pool string
}

// IsBlock reports whether the volume is handed over raw.
func (i Info) IsBlock() bool { return i.Content == backend.Block }

// volume is one volume for the length of one call.
type volume struct {
	Info
	manager *Manager
	pool    *pool.Pool
	// filesystem is nil for a block volume, whose content is never looked at.
	filesystem fs.Type
}

// Node returns the node's name.
func (m *Manager) Node() string { return m.node }

// OnChange sets a function that is called after each call that may have changed a volume.
func (m *Manager) OnChange(changed func(backend.Key)) { m.changed.Store(&changed) }

// Pools returns the node's pools.
func (m *Manager) Pools() *pool.Set { return m.pools }

func (m *Manager) describe(p *pool.Pool, stored backend.Volume) *volume {
	v := &volume{manager: m, pool: p}
	v.Info = Info{Volume: stored, ID: ID{NodeHash(m.node), p.ID(), stored.Key}, Pool: p.Spec.Name}
	if v.Problem == nil && !v.IsBlock() {
		var err error
		if v.filesystem, err = fs.Named(v.Content); err != nil {
			v.Problem = errs.Precondition.Errorf("it holds %.40q, which this release does not know: upgrade the driver", v.Content)
		}
	}
	return v
}

// find returns a volume even if it has a Problem.
func (m *Manager) find(id ID) (*volume, error) {
	p, err := m.pools.WithID(id.Pool)
	if err != nil {
		return nil, err
	}
	stored, err := p.Lookup(id.Key)
	if err != nil {
		return nil, err
	}
	v := m.describe(p, stored)
	v.ID = id
	return v, nil
}

func (m *Manager) findUsable(id ID) (*volume, error) {
	v, err := m.find(id)
	if err != nil {
		return nil, err
	}
	return v, v.Problem
}

// exclusively runs change unless another call is changing the same volume.
func (m *Manager) exclusively(key backend.Key, change func() error) error {
	if _, taken := m.busy.LoadOrStore(key, nil); taken {
		return errs.Busy.Errorf("another call is changing it: try again shortly")
	}
	defer func() {
		m.busy.Delete(key)
		if changed := m.changed.Load(); changed != nil {
			(*changed)(key)
		}
	}()
	return change()
}

// change runs an operation on a usable volume, under its lock.
func (m *Manager) change(id ID, operation func(*volume) error) error {
	return m.exclusively(id.Key, func() error {
		v, err := m.findUsable(id)
		if err != nil {
			return err
		}
		err = operation(v)
		v.noteDamage(err)
		return err
	})
}

// Get describes one volume.
func (m *Manager) Get(id ID) (Info, error) {
	v, err := m.find(id)
	if err != nil {
		return Info{}, err
	}
	return v.Info, nil
}

// List describes the volumes of every available pool, in the order of their ids.
func (m *Manager) List() ([]Info, error) {
	var all []Info
	for _, p := range m.pools.Available() {
		stored, err := p.List()
		if err != nil {
			return nil, fmt.Errorf("pool %q: %w", p.Spec.Name, err)
		}
		for _, one := range stored {
			all = append(all, m.describe(p, one).Info)
		}
	}
	slices.SortFunc(all, func(a, b Info) int { return strings.Compare(a.ID.String(), b.ID.String()) })
	return all, nil
}

// Delete removes a volume that nothing uses. A volume that does not exist counts as deleted.
func (m *Manager) Delete(ctx context.Context, id ID) error {
	return m.exclusively(id.Key, func() error {
		p, err := m.pools.WithID(id.Pool)
		if err != nil {
			return err
		}
		if v, err := m.find(id); err == nil {
			if err := v.checkDeletable(); err != nil {
				return err
			}
		} else if !errors.Is(err, errs.NotFound) {
			return err
		}
		if err := p.Delete(ctx, id.Key); err != nil {
			return err
		}
		m.damage.Delete(id.Key)
		return m.book.forget(id)
	})
}

func (v *volume) checkDeletable() error {
	// A later release may keep more with a volume than we know to remove.
	if errors.Is(v.Problem, errs.Precondition) {
		return v.Problem
	}
	use, err := v.manager.useOf(v.ID)
	if err != nil {
		return err
	}
	if mounts := use.all(); len(mounts) > 0 {
		return errs.InUse.Errorf("it is mounted at %s: unpublish and unstage it first", mounts[0].Path)
	}
	return v.giveUpView(use)
}

// giveUpView readies a volume with no known mounts for detaching.
func (v *volume) giveUpView(use *use) error {
	if !v.IsBlock() {
		return nil
	}
	if use.staging == nil {
		if err := use.checkUnbound(); err != nil {
			return err
		}
	}
	return use.dropView()
}
