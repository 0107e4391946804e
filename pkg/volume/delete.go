package volume

import (
	"context"
	"errors"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// Delete removes a volume that nothing uses, even one that is half copied. One that does not exist counts as deleted.
func (m *Manager) Delete(ctx context.Context, id ID) error { return m.remove(ctx, id) }

// remove deletes a volume or a snapshot, and before it the entries that go with it.
func (m *Manager) remove(ctx context.Context, id ID, with ...backend.Key) error {
	p, err := m.pools.WithID(id.Pool)
	if err != nil {
		return err
	}
	if err := m.stop(ctx, id.Key); err != nil {
		return err
	}
	return m.exclusively(id.Key, func() error {
		v, err := m.find(id)
		switch {
		case err == nil:
			err = v.checkDeletable()
		case errors.Is(err, errOtherKind):
			return nil
		case errors.Is(err, errs.NotFound):
			err = nil
		}
		for _, key := range append(with, id.Key) {
			if err == nil {
				err = p.Delete(ctx, key)
			}
		}
		if err != nil {
			return err
		}
		m.damage.Delete(id.Key)
		m.failedSnapshotFreezes.forget(id.Key)
		m.failedCloneFreezes.forget(id.Key)
		m.failedCopies.forget(id.Key)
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
	if mounts := append(use.all(), use.stale...); len(mounts) > 0 {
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
