package volume

import (
	"errors"
	"iter"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// listing holds the sorted ids that the last first page found, so that each later page costs only its own entries.
type listing struct{ ids atomic.Pointer[[]ID] }

// VolumesFrom yields the volumes in the order of their ids, from start on. An empty start begins a new list.
func (m *Manager) VolumesFrom(start string) iter.Seq2[Info, error] {
	return listFrom(&m.volumeIDs, start, m.List, func(info Info) ID { return info.ID }, m.Get)
}

// SnapshotsFrom is the same for snapshots.
func (m *Manager) SnapshotsFrom(start string) iter.Seq2[Snapshot, error] {
	return listFrom(&m.snapshotIDs, start, m.Snapshots, func(s Snapshot) ID { return s.ID }, m.GetSnapshot)
}

func listFrom[T any](l *listing, start string, all func() ([]T, error), idOf func(T) ID, get func(ID) (T, error)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		if start == "" || l.ids.Load() == nil {
			entries, err := all()
			if err != nil {
				yield(*new(T), err)
				return
			}
			ids := make([]ID, len(entries))
			for i, entry := range entries {
				ids[i] = idOf(entry)
			}
			l.ids.Store(&ids)
		}
		ids := *l.ids.Load()
		first, _ := slices.BinarySearchFunc(ids, start, func(id ID, start string) int { return strings.Compare(id.String(), start) })
		for _, id := range ids[first:] {
			entry, err := get(id)
			if !errors.Is(err, errs.NotFound) && !yield(entry, err) {
				return
			}
		}
	}
}
