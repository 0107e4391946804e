package volume

import (
	"os"
	"path"
	"path/filepath"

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
}

type mountNote struct {
	Path      string     `json:"path"`
	Device    uint64     `json:"device"`
	Options   fs.Options `json:"options,omitempty"`
	Exclusive bool       `json:"exclusive,omitempty"`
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

func (b book) write(id ID, notes page) error {
	return sys.WriteJSON(b.root, pageName(id), notes, sys.SurvivesKill)
}

func (b book) forget(id ID) error {
	_ = b.root.Remove(pageName(id) + ".tmp")
	return sys.IgnoreMissing(b.root.Remove(pageName(id)))
}
