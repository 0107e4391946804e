// Package volume is a volume's life on one node: create, grow, stage, publish, snapshot, copy and delete.
//
// Every operation compares with the disk and the kernel, never with what it did
// last time. So any call can be repeated, and finishes what a crash left.
package volume

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/watchdog"
)

// Manager holds the volumes of one node.
type Manager struct {
	node  string
	pools *pool.Set
	book  book
	// busy holds, as keys, the backend.Key of each volume that a call is changing.
	busy sync.Map
	// damage maps the backend.Key of a volume that could not be mounted to the reason.
	damage sync.Map
	// resizing and awaitingThaw hold, as keys, each backend.Key whose filesystem the kernel is growing, or is to grow after a thaw.
	resizing, awaitingThaw sync.Map
	checks                 nodeChecks
	freezer                watchdog.Freezer
	jobs                   jobs
	readers                readers
	slots                  slots
	// These are apart, so that a clone that keeps failing stops no backup.
	failedSnapshotFreezes, failedCloneFreezes failedFreezes
	failedCopies                              failedCopies
	volumeIDs, snapshotIDs                    listing
	changed                                   atomic.Pointer[func(backend.Key)]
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
	// source is set for a volume or a snapshot that is about to be copied.
	source sourceState
}

// Node returns the node's name.
func (m *Manager) Node() string { return m.node }

// OnChange sets a function that is called after each call that may have changed a volume.
func (m *Manager) OnChange(changed func(backend.Key)) { m.changed.Store(&changed) }

// Pools returns the node's pools.
func (m *Manager) Pools() *pool.Set { return m.pools }

func (m *Manager) describe(p *pool.Pool, stored backend.Volume) *volume {
	v := &volume{manager: m, pool: p}
	v.Info = Info{Volume: stored, ID: ID{NodeHash(m.node), p.ID(), stored.Key, stored.Role != ""}, Pool: p.Spec.Name}
	if v.Problem == nil && !v.IsBlock() {
		var err error
		if v.filesystem, err = fs.Named(v.Content); err != nil {
			v.Problem = errs.Precondition.Errorf("it holds %.40q, which this release does not know: upgrade the driver", v.Content)
		} else if p.ReadsZeros() {
			v.filesystem = v.filesystem.OnZeros()
		}
	}
	return v
}

var errOtherKind = errs.NotFound.Errorf("its key is that of another kind of entry in the pool")

// find returns a volume or a snapshot, even if it has a Problem.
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
	// A record that cannot be read may be either's.
	if v.Content != "" && v.ID.Snapshot != id.Snapshot || v.Role == backend.Pending {
		return nil, errOtherKind
	}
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

// lock fails if another call is changing the same volume.
func (m *Manager) lock(key backend.Key) (unlock func(), err error) {
	if _, taken := m.busy.LoadOrStore(key, nil); taken {
		return nil, errs.Busy.Errorf("another call is changing or copying it: try again shortly")
	}
	return func() {
		m.busy.Delete(key)
		if changed := m.changed.Load(); changed != nil {
			(*changed)(key)
		}
	}, nil
}

// exclusively runs change under a volume's lock.
func (m *Manager) exclusively(key backend.Key, change func() error) error {
	unlock, err := m.lock(key)
	if err != nil {
		return err
	}
	defer unlock()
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

// SetClaim stores with a volume which claim has it now, as "namespace/name". It fails with errs.Busy during another call.
func (m *Manager) SetClaim(ctx context.Context, id ID, claim string) error {
	return m.change(id, func(v *volume) error {
		if v.Claim == claim {
			return nil
		}
		return v.pool.SetClaim(ctx, v.Key, claim)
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
	all, err := m.listAll()
	all = slices.DeleteFunc(all, func(info Info) bool { return info.ID.Snapshot })
	slices.SortFunc(all, byID)
	return all, err
}

func byID(a, b Info) int {
	return cmp.Or(cmp.Compare(a.ID.Pool, b.ID.Pool), cmp.Compare(a.ID.Key, b.ID.Key))
}

func (m *Manager) listAll() ([]Info, error) {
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
	return all, nil
}
