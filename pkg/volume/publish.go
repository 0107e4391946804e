package volume

import (
	"context"
	"path/filepath"
	"slices"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
)

// Publish makes a volume that is staged at stagingDir appear at target.
func (m *Manager) Publish(ctx context.Context, id ID, stagingDir, target string, access Access) error {
	return m.changeFor(id, access, func(v *volume, use *use) error {
		if err := checkIsDir(filepath.Dir(target)); err != nil {
			return err
		}
		if err := v.remountIfFailed(context.WithoutCancel(ctx), use, v.stagingPoint(stagingDir)); err != nil {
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
	if err := v.checkWorking(use); err != nil {
		return err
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
