package volume

import (
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// Publish makes a volume that is staged at stagingDir appear at target.
func (m *Manager) Publish(id ID, stagingDir, target string, access Access) error {
	return m.change(id, func(v *volume) error {
		if err := v.CheckAccess(access); err != nil {
			return err
		}
		use, err := m.useOf(id)
		if err != nil {
			return err
		}
		if err := use.checkStaged(v.stagingPoint(stagingDir), target, access); err != nil {
			return err
		}
		wanted := mountNote{Path: target, Device: use.device.Number, Options: access.Options, Exclusive: access.Exclusive}
		if access.ReadOnly {
			wanted.Options = append(slices.Clone(access.Options), "ro")
		}
		mounted, err := use.checkFree(wanted)
		if err != nil {
			return err
		}
		return v.publish(use, wanted, mounted)
	})
}

// checkStaged makes sure that the staging path really holds this volume.
func (u *use) checkStaged(point, target string, access Access) error {
	switch occupant, _, err := u.at(point); {
	case err != nil:
		return err
	case occupant != thisVolume || !u.device.Exists():
		return errs.Precondition.Errorf("it is not staged at %s: stage it first", point)
	case point == target:
		return errs.Invalid.Errorf("the target path is the staging path: use another")
	case u.staging == nil:
		// The state directory was lost, and callers give both mounts the same options.
		u.staging = &mountNote{Path: point, Device: u.device.Number, Options: access.Options}
	}
	return nil
}

func (v *volume) publish(use *use, wanted mountNote, mounted bool) error {
	for _, other := range use.targets {
		if other.Path == wanted.Path {
			return nil
		}
	}
	for _, other := range use.targets {
		if other.Exclusive || wanted.Exclusive {
			return errs.Precondition.Errorf("it is published at %s, and the access mode allows one user: unpublish it there first", other.Path)
		}
	}
	if err := wanted.Options.CheckWithin(use.staging.Options); err != nil {
		return err
	}
	device := use.device
	if v.IsBlock() && wanted.Options.ReadOnly() {
		if err := use.ensureView(); err != nil {
			return err
		}
		device, wanted.Device = use.view, use.view.Number
	}
	use.targets = append(use.targets, wanted)
	if err := use.save(); err != nil || mounted {
		return err
	}
	return v.place(wanted.Path, func() (fs.Mount, error) {
		if v.IsBlock() {
			return fs.OpenNode(device)
		}
		return fs.Open(v.filesystem, device, use.staging.Options, wanted.Options)
	})
}

// Unpublish unmounts a volume from target and removes target.
func (m *Manager) Unpublish(id ID, target string) error {
	return m.exclusively(id.Key, func() error {
		use, err := m.useOf(id)
		if err != nil {
			return err
		}
		if use.staging != nil && use.staging.Path == target {
			return errs.Invalid.Errorf("%s is its staging path: unstage it instead", target)
		}
		if err := use.vacate(target); err != nil {
			return err
		}
		return m.checkExists(use)
	})
}

// vacate unmounts the volume from path and removes path, but only if it is then empty.
func (u *use) vacate(path string) error {
	switch occupant, _, err := u.at(path); {
	case err != nil:
		return err
	case occupant == somethingElse:
		return errs.Precondition.Errorf("something else is mounted at %s: check the volume id and the path", path)
	case occupant == thisVolume:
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
