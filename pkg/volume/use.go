package volume

import (
	"os"
	"slices"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

// viewLabel marks the read-only loop device that is stacked on a block volume.
// A read-only bind of a device's node would still take writes.
const viewLabel = "headroom-read-only"

// use is where a volume is mounted at this moment.
type use struct {
	id   ID
	book book
	// device is the volume's, and view its read-only view. Either may be no device.
	device, view sys.Device
	// unreachable is why the pool could not name the device. The notes then stand in for it.
	unreachable error
	staging     *mountNote
	targets     []mountNote
}

// devicesOf finds a volume's devices without looking at its mounts.
func (m *Manager) devicesOf(id ID) (*use, error) {
	u := &use{id: id, book: m.book}
	p, err := m.pools.WithID(id.Pool)
	if err == nil {
		u.device, err = p.Attached(id.Key)
	}
	if u.unreachable = err; u.device.Exists() {
		u.view, err = loop.Find(loop.Identity{Backing: loop.Backing{Device: u.device.Number}, Label: viewLabel})
		return u, err
	}
	return u, nil
}

// useOf keeps those of a volume's notes that the kernel confirms. It works
// without the volume's pool, so that a pod can end after its disk has died.
func (m *Manager) useOf(id ID) (*use, error) {
	u, err := m.devicesOf(id)
	if err != nil {
		return nil, err
	}
	holds := func(note mountNote) bool {
		mounted, statErr := fs.MountedAt(note.Path)
		if statErr != nil {
			err = statErr
		}
		return u.owns(mounted) || u.unreachable != nil && mounted == note.Device
	}
	notes := m.book.read(id)
	if notes.Staging != nil && holds(*notes.Staging) {
		u.staging = notes.Staging
	}
	u.targets = slices.DeleteFunc(notes.Targets, func(note mountNote) bool { return !holds(note) })
	return u, err
}

func (u *use) owns(number uint64) bool {
	return number != 0 && (number == u.device.Number || number == u.view.Number)
}

func (u *use) all() []mountNote {
	if u.staging == nil {
		return u.targets
	}
	return append(slices.Clone(u.targets), *u.staging)
}

type occupant int

const (
	nothing occupant = iota
	thisVolume
	somethingElse
)

// at says what is mounted at path, and returns our note of it if there is one.
func (u *use) at(path string) (occupant, *mountNote, error) {
	for _, note := range u.all() {
		if note.Path == path {
			return thisVolume, &note, nil
		}
	}
	switch mounted, err := fs.MountedAt(path); {
	case err != nil || mounted == 0:
		return nothing, nil, err
	case u.owns(mounted):
		return thisVolume, nil, nil
	}
	return somethingElse, nil, nil
}

// checkUnbound fails if a node of the volume is mounted without a note. A bind does not hold its
// device, so the kernel would let it go, and the number's next volume would appear in that place.
func (u *use) checkUnbound() error {
	for _, device := range []sys.Device{u.device, u.view} {
		if !device.Exists() {
			continue
		}
		if point, err := fs.BoundAt(device); err != nil {
			return err
		} else if point != "" {
			return errs.InUse.Errorf("it is mounted at %s: unpublish and unstage it first", point)
		}
	}
	return nil
}

func (u *use) save() error { return u.book.write(u.id, page{u.staging, u.targets}) }

func (u *use) ensureView() (err error) {
	if u.view.Exists() {
		return loop.Keep(u.view)
	}
	sectorSize, err := u.device.IntAttribute("queue/logical_block_size")
	if err != nil {
		return err
	}
	backing, err := os.Open(u.device.Path)
	if err != nil {
		return err
	}
	defer backing.Close()
	u.view, err = loop.Attach(backing, loop.Config{Label: viewLabel, SectorSize: sectorSize, ReadOnly: true})
	return err
}

func (u *use) growView(bytes int64) error {
	if !u.view.Exists() {
		return nil
	}
	return loop.Grow(u.view, bytes)
}

func (u *use) dropView() error {
	if !u.view.Exists() {
		return nil
	}
	return loop.Detach(u.view)
}
