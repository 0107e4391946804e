package volume

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// stagedNode is the file, inside its staging directory, that a block volume is bound to.
const stagedNode = "headroom-device"

func (v *volume) stagingPoint(dir string) string {
	if v.IsBlock() {
		return filepath.Join(dir, stagedNode)
	}
	return dir
}

// Stage mounts a volume at dir, and finishes any growth that is due. It never formats.
func (m *Manager) Stage(ctx context.Context, id ID, dir string, access Access) error {
	ctx = context.WithoutCancel(ctx)
	return m.changeFor(id, access, func(v *volume, use *use) error {
		wanted := mountNote{Path: v.stagingPoint(dir), Options: access.Options}
		if err := checkIsDir(dir); err != nil {
			return err
		}
		if err := v.unmountIfFailed(use, wanted.Path); err != nil {
			return err
		}
		return v.stageAt(ctx, use, wanted)
	})
}

// checkIsDir fails if a directory that the caller must make is missing. In a container, that means that the caller's
// directories are out of our sight. Making it would mount where no pod looks, and the pod would write to the node's own disk.
func checkIsDir(path string) error {
	_, err := os.Stat(path)
	if errors.Is(err, os.ErrNotExist) {
		return errs.Precondition.Errorf("the directory %s does not exist here: create it first, or in a cluster set node.kubeletDir to kubelet's real root directory", path)
	}
	return nil
}

func (v *volume) stageAt(ctx context.Context, use *use, wanted mountNote) error {
	mounted, err := use.checkFree(wanted)
	if err != nil {
		return err
	}
	if use.staging != nil && use.staging.Path != wanted.Path {
		return errs.Precondition.Errorf("it is staged at %s: unstage it there first", use.staging.Path)
	}
	err = v.stage(ctx, use, wanted, mounted)
	if err != nil && !mounted && len(use.targets) == 0 && use.checkUnbound() == nil {
		v.release(ctx)
	}
	return err
}

// checkFree reports whether the wanted mount exists already, and fails if another is in its place.
// It clears away the node of a device that has gone.
func (u *use) checkFree(wanted mountNote) (mounted bool, err error) {
	occupant, note, err := u.at(wanted.Path)
	switch {
	case occupant == somethingElse:
		return false, errs.Conflict.Errorf("something else is mounted at %s: unmount it, or use another path", wanted.Path)
	case occupant == staleNode:
		return false, fs.Unmount(wanted.Path)
	case note != nil && (!note.Options.Equal(wanted.Options) || note.Exclusive != wanted.Exclusive):
		return false, errs.Conflict.Errorf("it is mounted at %s with other options, access mode or read-only setting: unmount it there first", wanted.Path)
	}
	return occupant == thisVolume, err
}

func (v *volume) stage(ctx context.Context, use *use, wanted mountNote, mounted bool) (err error) {
	if use.device, err = v.pool.Attach(ctx, v.Key); err != nil {
		return err
	}
	if !mounted {
		if err := v.checkCanJoin(use, wanted.Options); err != nil {
			return err
		}
	}
	// A read-only mount cannot grow, so this is the last chance.
	if !mounted && wanted.Options.ReadOnly() && v.looksUngrown(use.device) {
		v.catchUp(ctx, use)
	}
	if wanted.Device = use.device.Number; use.staging == nil {
		use.staging = &wanted
		if err := use.save(); err != nil {
			return err
		}
	}
	if !mounted {
		err := v.place(wanted.Path, func() (fs.Mount, error) {
			if v.IsBlock() {
				return fs.OpenNode(use.device)
			}
			return v.mountFilesystem(ctx, use.device, wanted.Options)
		})
		if err != nil {
			return err
		}
	}
	v.catchUp(ctx, use)
	return nil
}

func (v *volume) looksUngrown(device sys.Device) bool {
	if v.IsBlock() {
		return false
	}
	geometry, err := fs.Inspect(v.filesystem, device)
	return err == nil && !geometry.Fills(v.Size)
}

// catchUp finishes an earlier growth. Its failure never keeps a pod from its data.
func (v *volume) catchUp(ctx context.Context, use *use) {
	if _, err := v.grow(ctx, use, v.Size, DeviceAndFilesystem); err != nil {
		slog.WarnContext(ctx, "the volume is staged at its old size", "volume", v.ID.String(), "reason", err)
	}
}

// mountFilesystem checks and tidies the filesystem too, unless it is in use or must not be written to.
func (v *volume) mountFilesystem(ctx context.Context, device sys.Device, options fs.Options) (fs.Mount, error) {
	if options.ReadOnly() || device.Claimed() {
		return fs.Open(v.filesystem, device, options, nil)
	}
	if err := fs.Prepare(ctx, v.filesystem, device); err != nil {
		return fs.Mount{}, err
	}
	mount, err := fs.Open(v.filesystem, device, options, nil)
	if err != nil {
		return fs.Mount{}, err
	}
	v.manager.damage.Delete(v.Key)
	if err := fs.Resume(v.filesystem, mount, device); err != nil {
		slog.WarnContext(ctx, "cannot finish an earlier growth", "volume", v.ID.String(), "reason", err)
	}
	return mount, nil
}

// place opens a mount and puts it at path, making the directory or file to hold it, but never its parent.
func (v *volume) place(path string, open func() (fs.Mount, error)) error {
	mount, err := open()
	if err != nil {
		return err
	}
	defer mount.Close()
	err = sys.Step("make mount point", func() error {
		if !v.IsBlock() {
			if err := os.Mkdir(path, 0o750); !errors.Is(err, os.ErrExist) {
				return err
			}
			return nil
		}
		file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
		return file.Close()
	})
	if err != nil {
		return err
	}
	return mount.Place(path)
}
