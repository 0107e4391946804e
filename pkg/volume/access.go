package volume

import (
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
)

// Access is how a caller means to use a volume.
type Access struct {
	Block bool
	// Filesystem is nil if the caller takes whichever the volume has.
	Filesystem fs.Type
	Options    fs.Options
	ReadOnly   bool
	// Exclusive allows only one target at a time.
	Exclusive bool
}

// CheckAccess fails if the volume cannot be used in that way.
func (i Info) CheckAccess(access Access) error {
	switch {
	case i.Problem != nil:
		return i.Problem
	case access.Block && !i.IsBlock():
		return errs.Precondition.Errorf("it was created as %s, not as a block volume: use it as a filesystem", i.Content)
	case !access.Block && i.IsBlock():
		return errs.Precondition.Errorf("it was created as a block volume and is never formatted or mounted: use it as a block device")
	case access.Filesystem != nil && access.Filesystem.Name() != i.Content:
		return errs.Precondition.Errorf("it holds %s and is never formatted again: ask for %[1]s, not %s", i.Content, access.Filesystem.Name())
	}
	return nil
}

// changeFor is change for an operation that mounts: the access must suit the volume.
func (m *Manager) changeFor(id ID, access Access, operation func(*volume, *use) error) error {
	return m.change(id, func(v *volume) error {
		if err := v.CheckAccess(access); err != nil {
			return err
		}
		use, err := m.useOf(id)
		if err != nil {
			return err
		}
		return operation(v, use)
	})
}
