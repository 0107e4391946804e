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
	// stale holds the mounts of a block volume whose device has gone from under them.
	stale []mountNote
	// noted is all that the book says, confirmed or not.
	noted page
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
	u.noted = m.book.read(id)
	for _, note := range u.noted.mounts() {
		mounted, err := fs.MountedAt(note.Path)
		holds := u.owns(mounted) || u.unreachable != nil && mounted == note.Device
		switch {
		case err != nil:
			return nil, err
		case holds && u.noted.Staging != nil && note.Path == u.noted.Staging.Path:
			u.staging = &note
		case holds:
			u.targets = append(u.targets, note)
		case mounted == note.Device && isNode(note.Path) && !m.book.hasOther(id, note):
			u.stale = append(u.stale, note)
		}
	}
	return u, nil
}

func isNode(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode()&os.ModeDevice != 0
}

// isDeadNode reports whether what is mounted at path is the node of a device that is gone or has nothing behind it.
func isDeadNode(path string, number uint64) bool {
	bytes, err := sys.Device{Number: number}.Size()
	return isNode(path) && bytes == 0 && sys.IgnoreMissing(err) == nil
}

func (u *use) owns(number uint64) bool {
	return number != 0 && (number == u.device.Number || number == u.view.Number)
}

func (u *use) all() []mountNote { return page{Staging: u.staging, Targets: u.targets}.mounts() }

type occupant int

const (
	nothing occupant = iota
	thisVolume
	// staleNode is the node of a device that this volume no longer has.
	staleNode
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
	case slices.ContainsFunc(u.stale, func(note mountNote) bool { return note.Path == path }) || isDeadNode(path, mounted):
		return staleNode, nil, nil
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

func (u *use) save() error {
	notes := page{Staging: u.staging, Targets: slices.Clone(u.targets)}
	for _, note := range u.stale {
		replaced := slices.ContainsFunc(u.all(), func(other mountNote) bool { return other.Path == note.Path })
		if !replaced {
			notes.Targets = append(notes.Targets, note)
		}
	}
	return u.book.write(u.id, notes)
}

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
