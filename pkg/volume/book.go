package volume

import (
	iofs "io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const mountsDir = "mounts"

// book notes where each volume was mounted and with what settings, which the mount
// table cannot repeat exactly. A note is written before its mount and is believed
// only while the kernel shows that mount, so it need not survive a power cut.
type book struct{ root *os.Root }

type page struct {
	Staging *mountNote  `json:"staging,omitempty"`
	Targets []mountNote `json:"targets,omitempty"`
	// Lingering is a staging that has ended while another mount namespace kept the filesystem.
	Lingering *mountNote `json:"lingering,omitempty"`
}

func (p page) mounts() []mountNote {
	if p.Staging == nil {
		return p.Targets
	}
	return append(slices.Clone(p.Targets), *p.Staging)
}

type mountNote struct {
	Path      string     `json:"path"`
	Device    uint64     `json:"device"`
	Options   fs.Options `json:"options,omitempty"`
	Exclusive bool       `json:"exclusive,omitempty"`
	// Remounted says that we undid this staging to make it afresh, so we may make it again if it is absent.
	Remounted bool `json:"remounted,omitempty"`
}

func openBook(dir string) (book, error) {
	if err := os.MkdirAll(filepath.Join(dir, mountsDir), 0o700); err != nil {
		return book{}, err
	}
	root, err := os.OpenRoot(dir)
	return book{root}, err
}

func pageName(id ID) string { return path.Join(mountsDir, id.Pool+"-"+string(id.Key)+".json") }

// read takes an unreadable page as blank: only a power cut tears one, and no mount outlives that.
func (b book) read(id ID) page {
	found, err := sys.ReadJSON[page](b.root, pageName(id))
	if err != nil {
		return page{}
	}
	return found
}

// hasOther reports whether another volume has a note of the same mount. It reads every page.
func (b book) hasOther(id ID, mount mountNote) bool {
	names, _ := iofs.Glob(b.root.FS(), path.Join(mountsDir, "*.json"))
	for _, name := range names {
		other, _ := sys.ReadJSON[page](b.root, name)
		same := func(note mountNote) bool { return note.Path == mount.Path && note.Device == mount.Device }
		if name != pageName(id) && slices.ContainsFunc(other.mounts(), same) {
			return true
		}
	}
	return false
}

func (b book) write(id ID, notes page) error {
	return sys.WriteJSON(b.root, pageName(id), notes, sys.SurvivesKill)
}

func (b book) forget(id ID) error {
	_ = b.root.Remove(pageName(id) + ".tmp")
	return sys.IgnoreMissing(b.root.Remove(pageName(id)))
}
