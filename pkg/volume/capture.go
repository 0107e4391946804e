package volume

import (
	"context"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
)

// planCopy describes a copy of this volume or snapshot, of the same size.
func (v *volume) planCopy(key backend.Key) backend.Volume {
	return backend.Volume{Key: key, Size: v.Size, SectorSize: v.SectorSize, Record: backend.Record{
		Format: backend.SnapshotFormat, Content: v.Content, Source: v.ID.String(), Granule: v.Shape().Granule,
	}}
}

// whileUnchanged takes the lock of a source that was looked at before, and makes sure that it is still the same.
func (v *volume) whileUnchanged(operation func(*use) error) error {
	unlock, err := v.manager.lock(v.Key)
	if err != nil {
		return ofSource(v.ID, err)
	}
	defer unlock()
	now, err := v.manager.findUsable(v.ID)
	if err != nil {
		return ofSource(v.ID, err)
	}
	if now.Size != v.Size || now.Content != v.Content || now.Source != v.Source {
		return errs.Busy.Errorf("its source has just grown: try again")
	}
	use, err := v.manager.useOf(v.ID)
	if err != nil {
		return err
	}
	return operation(use)
}

// isLive reports whether anything could write to the volume while its lock is held.
func (v *volume) isLive(use *use) (bool, error) {
	switch {
	case use.unreachable != nil || !use.device.Exists():
		return false, use.unreachable
	case use.device.Claimed():
		return true, nil
	case !v.IsBlock():
		return false, nil
	case use.staging == nil:
		return use.checkUnbound() != nil, nil
	}
	return slices.ContainsFunc(use.targets, func(target mountNote) bool { return !target.Options.ReadOnly() }), nil
}

// stagedRoot opens the root of the volume's filesystem, or returns nil if that is not staged.
func (v *volume) stagedRoot(use *use) (*os.File, error) {
	if v.IsBlock() || use.staging == nil {
		return nil, nil
	}
	return fs.OpenRoot(use.staging.Path, use.device)
}

// flush writes out what is only in memory, so that a copy has it and the pause that follows is short.
func (v *volume) flush(use *use) error {
	if !use.device.Exists() {
		return nil
	}
	device, err := os.Open(use.device.Path)
	if err != nil {
		return err
	}
	defer device.Close()
	// A filesystem that has failed is still worth a snapshot.
	if root, _ := v.stagedRoot(use); root != nil {
		_, _ = unix.Syncfs(int(root.Fd())), root.Close()
	} else if !v.IsBlock() && use.device.Claimed() {
		// Another mount namespace has the filesystem. Only this request reaches it from here.
		if err := unix.IoctlSetInt(int(device.Fd()), unix.BLKFLSBUF, 0); err != nil {
			return fmt.Errorf("flush the filesystem on %s: %w", use.device.Path, err)
		}
	}
	return device.Sync()
}

// captureSize returns the space that capture takes.
func (v *volume) captureSize(plan backend.Volume) int64 {
	if v.source.capturing == backend.Leaning {
		return backend.LeaningSize(v.Size, v.pool.Granule())
	}
	return plan.Size
}

// capture makes a draft, in the same pool, of one point in time, in the cheapest sound way that the pool has.
// The caller holds the lock of a volume, or is a reader of a snapshot.
func (v *volume) capture(ctx context.Context, use *use, plan backend.Volume, purpose pool.Purpose, j *job) (draft backend.Draft, err error) {
	if v.source.capturing == backend.Copying {
		return v.copyWhole(ctx, use, plan, purpose, j)
	}
	err = v.pool.Take(ctx, v.captureSize(plan), purpose, func() error {
		if err := v.flush(use); err != nil {
			return err
		}
		draft, err = v.pool.Capture(ctx, v.Key, plan)
		return err
	})
	return draft, err
}

// captureForNew is capture for a new volume or snapshot. It takes the lock, so the caller waits for space first.
func (v *volume) captureForNew(ctx context.Context, plan backend.Volume, j *job) (draft backend.Draft, err error) {
	err = v.whileUnchanged(func(use *use) error {
		draft, err = v.capture(ctx, use, plan, pool.ForNewVolume, j)
		return err
	})
	return draft, err
}

func (v *volume) copyWhole(ctx context.Context, use *use, plan backend.Volume, purpose pool.Purpose, j *job) (backend.Draft, error) {
	live, err := v.isLive(use)
	// A filesystem that has failed cannot be frozen, and writes no more.
	freezes := live && !v.IsBlock() && !v.hasFailed(use)
	if err == nil && freezes {
		err = v.checkFreezable(use)
	}
	if err != nil {
		return nil, err
	}
	return filledDraft(ctx, v.pool, plan, purpose, j, func(to Receiver) error {
		if err := v.flush(use); err != nil {
			return err
		}
		switch {
		case freezes:
			return v.sendFrozen(ctx, use, to)
		case live:
			return v.sendIfIdle(ctx, use.device, to)
		}
		return v.sendStopped(ctx, use.device, to)
	})
}
