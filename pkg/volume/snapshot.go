package volume

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
)

// readyWait is how long a call waits for a snapshot whose point in time is fixed. The
// answer lets an application go on, so it must not wait for a long copy.
const readyWait = time.Second

// SnapshotRequest describes a snapshot to take.
type SnapshotRequest struct {
	Name, Claim string
	Source      ID
}

// TakeSnapshot returns the snapshot of that name, once its point in time is fixed.
//
// A failure after that answers the next call, and the call after it copies again. So the
// caller learns both the cause and the id, without which it could not delete the snapshot.
func (m *Manager) TakeSnapshot(ctx context.Context, request SnapshotRequest) (Snapshot, error) {
	if err := m.failedCopies.report(SnapshotKeyOf(request.Name)); err != nil {
		return Snapshot{}, err
	}
	j, err := m.joinSnapshot(request)
	if err == nil {
		err = j.await(ctx, j.fixed)
	}
	if err != nil {
		return Snapshot{}, err
	}
	select {
	case <-j.ended:
	case <-time.After(readyWait):
	}
	return m.GetSnapshot(j.made.ID)
}

func (m *Manager) snapshotID(p *pool.Pool, key backend.Key) ID {
	return ID{Node: NodeHash(m.node), Pool: p.ID(), Key: key, Snapshot: true}
}

func (m *Manager) joinSnapshot(request SnapshotRequest) (*job, error) {
	key := SnapshotKeyOf(request.Name)
	j, _, err := m.join(key, Copy{Name: request.Name, Claim: request.Claim, Source: request.Source.String(), Snapshot: true}, func(ctx context.Context, j *job) error {
		p, err := m.pools.WithID(request.Source.Pool)
		if p = cmp.Or(m.poolWith(key), m.poolWith(pendingKey(key)), p); p == nil {
			return err
		}
		j.made.ID = m.snapshotID(p, key)
		found, err := m.GetSnapshot(j.made.ID)
		if errors.Is(err, errs.NotFound) {
			return m.takeSnapshot(ctx, request, j)
		}
		if err = cmp.Or(err, found.Problem, checkSource(found.Source, request.Source.String())); err != nil {
			return err
		}
		j.fix()
		return m.finishSnapshot(ctx, p, key, nil, j)
	})
	return j, err
}

func (m *Manager) takeSnapshot(ctx context.Context, request SnapshotRequest, j *job) error {
	v, err := m.findSource(ctx, request.Source)
	if err != nil {
		return err
	}
	v.source.failures = &m.failedSnapshotFreezes
	plan := v.planCopy(j.made.ID.Key)
	plan.Role, plan.Name, plan.Claim = backend.Snapshot, request.Name, request.Claim
	take := func() error {
		plan.Taken = time.Now().UnixNano()
		if v.source.capturing == backend.Leaning {
			return v.snapshotByLeaning(ctx, plan, j)
		}
		return v.snapshotDirectly(ctx, plan, j)
	}
	// The other ways fix their point in time at once, however many copies run.
	if v.source.capturing == backend.Copying {
		err = inSlot(ctx, m.slots.snapshots, take)
	} else {
		err = take()
	}
	if err == nil {
		slog.InfoContext(ctx, "took snapshot", "snapshot", j.made.ID.String(), "name", plan.Name, "source", plan.Source, "duration", time.Since(time.Unix(0, plan.Taken)))
	}
	return v.noteFreezeOutcome(ctx, err)
}

// awaitRoom comes before the source's lock, so that a wait for space keeps nothing from the source.
func (v *volume) awaitRoom(ctx context.Context, bytes int64) error {
	err := v.pool.Await(ctx, bytes, pool.ForNewVolume)
	if short := (*pool.ShortError)(nil); errors.As(err, &short) {
		return errs.NoSpace.Errorf("the snapshot needs %s in pool %q, which has room for %s: delete something or add space, or stop the pods and clone the claim elsewhere",
			size.Format(bytes), v.Pool, size.Format(short.Room))
	}
	return err
}

func (v *volume) snapshotDirectly(ctx context.Context, plan backend.Volume, j *job) error {
	if err := v.awaitRoom(ctx, plan.Size); err != nil {
		return err
	}
	draft, err := v.captureForNew(ctx, plan, j)
	if err != nil {
		return err
	}
	return commit(ctx, draft, func() error { return v.finishSnapshotDraft(ctx, plan.Key, draft) })
}

// snapshotByLeaning stores the point in time as a pending entry, which survives a crash, and then copies that out.
func (v *volume) snapshotByLeaning(ctx context.Context, plan backend.Volume, j *job) error {
	if err := v.awaitRoom(ctx, plan.Size+v.captureSize(plan)); err != nil {
		return err
	}
	draft, err := allocate(ctx, v.pool, plan, pool.ForNewVolume)
	if err != nil {
		return err
	}
	pending := plan
	pending.Key, pending.Role = pendingKey(plan.Key), backend.Pending
	err = v.whileUnchanged(func(use *use) error {
		// The rest of one that was being deleted may be in the way.
		if err := v.pool.Delete(ctx, pending.Key); err != nil {
			return err
		}
		held, err := v.capture(ctx, use, pending, pool.ForGrowth, j)
		if err != nil {
			return err
		}
		return commit(ctx, held, func() error { return nil })
	})
	if err != nil {
		return errors.Join(err, draft.Abandon(ctx))
	}
	j.fix()
	return v.manager.finishSnapshot(ctx, v.pool, plan.Key, draft, j)
}

// finishSnapshot copies out and removes a snapshot's pending entry, if it has one. draft may be nil.
func (m *Manager) finishSnapshot(ctx context.Context, p *pool.Pool, key backend.Key, draft backend.Draft, j *job) error {
	stored, err := p.Lookup(pendingKey(key))
	if errors.Is(err, errs.NotFound) {
		m.failedCopies.forget(key)
		return nil
	}
	if err == nil && stored.Leans && !p.Has(key) {
		err = m.describe(p, stored).copyOut(ctx, key, draft, j)
	}
	if err == nil {
		err = p.Delete(ctx, stored.Key)
	}
	if err == nil {
		m.failedCopies.forget(key)
	} else if ctx.Err() == nil {
		// After a final code, the snapshotter would never ask for the id.
		m.failedCopies.add(key, errs.Unavailable.Errorf("its point in time is fixed, but its copy failed and will be tried again: %w", err))
	}
	return err
}

func (v *volume) copyOut(ctx context.Context, key backend.Key, draft backend.Draft, j *job) (err error) {
	if draft == nil {
		plan := backend.Volume{Key: key, Size: v.Size, Record: v.Record}
		plan.Role = backend.Snapshot
		// The snapshot was promised already, so it may use the growth reserve.
		if draft, err = allocate(ctx, v.pool, plan, pool.ForGrowth); err != nil {
			return err
		}
	}
	return commit(ctx, draft, func() error {
		device, err := v.pool.Attach(ctx, v.Key)
		if err == nil {
			err = v.settle(device.Path)
		}
		if err != nil {
			return err
		}
		return inSlot(ctx, v.manager.slots.snapshots, func() error {
			return fillDraft(v.pool, draft, j, func(to Receiver) error { return v.sendStored(ctx, v.Key, to) })
		})
	})
}

// resumeSnapshots starts again on the snapshots that a crash left pending.
func (m *Manager) resumeSnapshots(p *pool.Pool, stored []backend.Volume) {
	for _, one := range stored {
		if one.Role != backend.Pending || one.Problem != nil {
			continue
		}
		key := SnapshotKeyOf(one.Name)
		_, _, _ = m.join(key, Copy{Name: one.Name, Claim: one.Claim, Source: one.Source, Snapshot: true}, func(ctx context.Context, j *job) error {
			j.made.ID = m.snapshotID(p, key)
			if one.Leans || p.Has(key) {
				j.fix()
			}
			return m.finishSnapshot(ctx, p, key, nil, j)
		})
	}
}
