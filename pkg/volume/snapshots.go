package volume

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// Snapshot describes a snapshot whose point in time is fixed.
type Snapshot struct {
	Info
	// Least is the smallest request that restores it.
	Least int64
	Ready bool
}

// pendingKey returns the key under which a snapshot's point in time is held until it is copied out.
func pendingKey(snapshot backend.Key) backend.Key { return SnapshotKeyOf("\x00" + string(snapshot)) }

// GetSnapshot describes one snapshot.
func (m *Manager) GetSnapshot(id ID) (Snapshot, error) {
	p, err := m.pools.WithID(id.Pool)
	if err != nil {
		return Snapshot{}, err
	}
	// In the order of a snapshot's life, so that one that is just being finished is not missed.
	pending, pendingErr := p.Lookup(pendingKey(id.Key))
	v, err := m.find(id)
	if errors.Is(err, errs.NotFound) && pending.Leans {
		v, err = m.describe(p, pending), nil
		v.ID = id
	}
	if err != nil {
		return Snapshot{}, err
	}
	return Snapshot{Info: v.Info, Least: v.Shape().Least(), Ready: pendingErr != nil && v.Problem == nil}, nil
}

// Snapshots describes the snapshots of every available pool, in the order of their ids.
func (m *Manager) Snapshots() (snapshots []Snapshot, err error) {
	all, err := m.listAll()
	for _, info := range all {
		if info.Role == "" {
			continue
		}
		if info.Role == backend.Pending {
			info.ID.Key = SnapshotKeyOf(info.Name)
		}
		if snapshot, err := m.GetSnapshot(info.ID); err == nil {
			snapshot.Problem = cmp.Or(snapshot.Problem, m.failedCopies.last(info.ID.Key))
			snapshots = append(snapshots, snapshot)
		} else if !errors.Is(err, errs.NotFound) {
			return nil, err
		}
	}
	slices.SortFunc(snapshots, func(a, b Snapshot) int { return byID(a.Info, b.Info) })
	return slices.CompactFunc(snapshots, func(a, b Snapshot) bool { return a.ID == b.ID }), err
}

// DeleteSnapshot removes a snapshot, even one that is half copied. One that does not exist counts as deleted.
func (m *Manager) DeleteSnapshot(ctx context.Context, id ID) error {
	leave, ok := m.readers.enter(id.Key, -1)
	if !ok {
		return errs.InUse.Errorf("a volume is being restored from it: this goes on when that has ended")
	}
	defer leave()
	return m.remove(ctx, id, pendingKey(id.Key))
}
