package volume

import (
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

func notMountedAt(path string) error {
	return errs.NotFound.Errorf("it is not mounted at %.256q", path)
}

// mountedAt returns a volume and its device if path is where it is staged or published.
func (m *Manager) mountedAt(id ID, path string) (*volume, sys.Device, error) {
	v, err := m.findUsable(id)
	if err != nil {
		return nil, sys.Device{}, err
	}
	use, err := m.devicesOf(id)
	if err != nil {
		return nil, sys.Device{}, err
	}
	for _, point := range []string{path, v.stagingPoint(path)} {
		if occupant, _, err := use.at(point); err != nil || occupant == thisVolume {
			return v, use.device, err
		}
	}
	return nil, sys.Device{}, notMountedAt(path)
}

// CheckMounted fails with errs.NotFound unless the volume is staged or published at path.
func (m *Manager) CheckMounted(id ID, path string) error {
	_, _, err := m.mountedAt(id, path)
	return err
}

// Usage measures the volume at path. Of a block volume only the total is known.
// It takes no lock, so it neither waits for a slow call nor aborts one.
func (m *Manager) Usage(id ID, path string) (usage fs.Usage, err error) {
	v, device, err := m.mountedAt(id, path)
	if err != nil {
		return usage, err
	}
	if v.IsBlock() {
		usage.Bytes.Total, err = device.Size()
		return usage, err
	}
	root, err := fs.OpenRoot(path, device)
	if err != nil {
		return usage, err
	}
	if root == nil {
		return usage, notMountedAt(path)
	}
	defer root.Close()
	return fs.Measure(root)
}
