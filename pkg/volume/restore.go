package volume

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
)

func ofSource(id ID, err error) error { return fmt.Errorf("its source %s: %w", id, err) }

// checkSource compares two ids, or their absence, without the node, which changes when a disk moves.
func checkSource(stored, requested string) error {
	if SameOnDisk(stored, requested) {
		return nil
	}
	return errs.Conflict.Errorf("it exists with the source %q, and the request is for %q: use another name", stored, requested)
}

// createCopy is Create for a request that has a source. The copy outlives the call, and a repeat joins the wait.
func (m *Manager) createCopy(ctx context.Context, key backend.Key, request Request) (Info, error) {
	if request.Unwanted {
		if err := m.stop(ctx, key); err != nil {
			return Info{}, err
		}
		// A pool that is not open may have the finished volume.
		_, err := m.pools.Named(request.Pool)
		if m.poolWith(key) == nil && !errors.Is(err, errs.Unavailable) {
			return Info{}, errs.Precondition.Errorf("its claim was deleted, so its copy has been given up")
		}
	}
	j, err := m.joinCopy(ctx, key, request)
	if err == nil {
		err = j.await(ctx, nil)
	}
	if err != nil {
		return Info{}, err
	}
	return j.made, j.made.checkSuits(request)
}

// joinCopy waits for its turn within the call, since the way to a source on another node ends with that.
func (m *Manager) joinCopy(ctx context.Context, key backend.Key, request Request) (*job, error) {
	leaveSlot := func() {}
	if m.jobFor(key) == nil && m.poolWith(key) == nil {
		waiting, cancel := inTimeToAnswer(ctx)
		defer cancel()
		if m.slots.volumes.Acquire(waiting, 1) != nil {
			return nil, errs.Busy.Errorf("the node is making %d other copies, and this one waits for its turn: ask again", copiesAtOnce)
		}
		leaveSlot = func() { m.slots.volumes.Release(1) }
	}
	about := Copy{Name: request.Name, Claim: request.Claim, Source: request.source()}
	j, started, err := m.join(key, about, func(ctx context.Context, j *job) (err error) {
		defer leaveSlot()
		j.made, err = m.findOrMake(key, request, func(p *pool.Pool) (stored backend.Volume, err error) {
			err = m.opener(request)(ctx, func(origin Origin) (err error) {
				stored, err = restore(ctx, p, request, origin, j)
				return err
			})
			return stored, err
		})
		return err
	})
	if !started {
		leaveSlot()
	}
	return j, err
}

func (m *Manager) opener(request Request) Opener {
	if _, err := m.find(*request.Source); err != nil && request.Elsewhere != nil {
		return request.Elsewhere
	}
	return m.Open(*request.Source)
}

// planRestore describes the volume that a request asks to be made from an origin.
func planRestore(request Request, origin Shape, granule int64) (plan backend.Volume, err error) {
	plan = request.plan()
	plan.SectorSize, plan.Granule = origin.SectorSize, origin.Granule
	switch {
	case request.Filesystem == nil:
	case origin.Content == backend.Block:
		return plan, errs.Invalid.Errorf("its source is a block volume, which is never mounted: ask for a block volume")
	case request.AnyFilesystem:
		plan.Content = origin.Content
	case origin.Content != plan.Content:
		return plan, errs.Invalid.Errorf("its source holds %.40s and the request is for %s: use a class whose fstype is %.40[1]s", origin.Content, plan.Content)
	}
	if request.Size.Required > 0 && request.Size.Required < origin.Least() {
		return plan, errs.OutOfRange.Errorf("%s is less than its source, and a volume never shrinks: ask for at least %s", size.Format(request.Size.Required), size.Format(origin.Size))
	}
	plan.Size, err = request.Size.Fit(origin.Size, granule)
	return plan, err
}

func restore(ctx context.Context, p *pool.Pool, request Request, origin Origin, j *job) (backend.Volume, error) {
	plan, err := planRestore(request, origin.Shape(), p.Granule())
	if err != nil {
		return plan, err
	}
	draft, err := draftOf(ctx, p, plan, origin, j)
	if err != nil {
		return plan, explainShortage(err, p, plan.Size, 0, origin.Shape().Size)
	}
	return plan, commit(ctx, draft, func() error { return finishCopy(ctx, p, plan, origin, draft) })
}

// draftOf returns a draft that holds the origin's bytes.
func draftOf(ctx context.Context, p *pool.Pool, plan backend.Volume, origin Origin, j *job) (backend.Draft, error) {
	if v, local := origin.(*volume); local && v.pool == p && v.source.capturing != backend.Leaning {
		if v.ID.Snapshot {
			return v.capture(ctx, new(use), plan, pool.ForNewVolume, j)
		}
		// A wait for space must not keep the source locked.
		if err := p.Await(ctx, plan.Size, pool.ForNewVolume); err != nil {
			return nil, err
		}
		return v.captureForNew(ctx, plan, j)
	}
	return filledDraft(ctx, p, plan, pool.ForNewVolume, j, func(to Receiver) error { return origin.Send(ctx, to) })
}

// finishCopy makes the filesystem fill the draft. One that cannot grow is still handed over, and staging tries again.
func finishCopy(ctx context.Context, p *pool.Pool, plan backend.Volume, origin Origin, draft backend.Draft) error {
	if plan.Content == backend.Block {
		return nil
	}
	filesystem, err := fs.Named(plan.Content)
	if err != nil {
		return err
	}
	source, local := origin.(*volume)
	if err := fs.GrowCopy(filesystem, draft.Path()); errors.Is(err, errs.Precondition) {
		slog.Warn("the copy's filesystem keeps its source's size for now", "name", plan.Name, "reason", err)
	} else if err != nil {
		return acceptIfInherited(ctx, err, draft, local && source.source.sound)
	}
	// A snapshot has had this done already.
	if local && source.pool == p && !source.ID.Snapshot {
		return source.dropUnused(ctx, plan.Key, draft)
	}
	return nil
}
