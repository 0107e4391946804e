package volume

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

// Unpublish unmounts a volume from target and removes target. One that no longer exists counts as unpublished.
func (m *Manager) Unpublish(id ID, target string) error {
	return m.exclusively(id.Key, func() error {
		use, err := m.useOf(id)
		if err != nil {
			return err
		}
		if use.staging != nil && use.staging.Path == target {
			return errs.Invalid.Errorf("%s is its staging path: unstage it instead", target)
		}
		return use.vacate(target)
	})
}

// vacate unmounts the volume from path and removes path, but only if it is then empty.
func (u *use) vacate(path string) error {
	switch occupant, _, err := u.at(path); {
	case err != nil:
		return err
	case occupant == somethingElse:
		return errs.Precondition.Errorf("something else is mounted at %s: check the volume id and the path", path)
	case occupant == thisVolume || occupant == staleNode:
		if err := fs.Unmount(path); err != nil {
			return err
		}
	}
	info, err := os.Lstat(path)
	if errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	if err != nil {
		return sys.IgnoreMissing(err)
	}
	if err = unix.ENOTEMPTY; info.IsDir() || info.Mode().IsRegular() && info.Size() == 0 {
		err = sys.Step("remove mount point", func() error { return os.Remove(path) })
	}
	if errors.Is(err, unix.ENOTEMPTY) {
		return errs.Precondition.Errorf("%s holds data that is not on the volume: move that away first", path)
	}
	return err
}

// Unstage unmounts a volume from dir. It leaves alone whatever else is mounted there.
func (m *Manager) Unstage(ctx context.Context, id ID, dir string) error {
	return m.exclusively(id.Key, func() error {
		use, err := m.useOf(id)
		if err != nil {
			return err
		}
		node := filepath.Join(dir, stagedNode)
		if use.staging != nil && use.staging.Path != dir && use.staging.Path != node {
			return nil
		}
		for _, target := range slices.Concat(use.targets, use.stale) {
			if target.Path != node {
				return errs.InUse.Errorf("it is published at %s: unpublish it first", target.Path)
			}
		}
		if err := use.unstage(dir, node); err != nil {
			return err
		}
		// A mount that lingers in some container is no reason to hold up the pod's end.
		lingers := use.device.Exists() && use.device.Claimed()
		if err := m.detach(ctx, use); err != nil && !errors.Is(err, errs.InUse) {
			return err
		}
		if last := use.lastStaging(); last != nil && lingers {
			return m.book.write(id, page{Lingering: last})
		}
		return m.book.forget(id)
	})
}

// detach gives up the devices of a volume that has just been unstaged.
func (m *Manager) detach(ctx context.Context, use *use) error {
	if use.unreachable != nil && use.staging != nil {
		return loop.Abandon(use.staging.Device)
	}
	if !use.device.Exists() {
		return nil
	}
	v, err := m.find(use.id)
	if err == nil {
		err = v.giveUpView(use)
	}
	if err != nil {
		return err
	}
	return v.pool.Detach(ctx, v.Key)
}

func (u *use) unstage(dir, node string) error {
	switch occupant, _, err := u.at(dir); {
	case err != nil || occupant == somethingElse:
		return err
	case occupant == thisVolume:
		return thawAndUnmount(dir)
	}
	return u.vacate(node)
}

// thawAndUnmount thaws first, because a filesystem that is unmounted while frozen holds its device for good.
func thawAndUnmount(dir string) error {
	if root, err := os.Open(dir); err == nil {
		_, _ = fs.Thaw(root), root.Close()
	}
	return fs.Unmount(dir)
}
