// Package watchdog bounds how long an application's writes are held, even if the driver dies meanwhile.
package watchdog

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const notesDir = "frozen"

// ErrTooLong says that a freeze has passed its limit, or was going to.
var ErrTooLong = errors.New("the freeze would pass its limit")

var errThawed = errs.Busy.Errorf("something else thawed the filesystem during the copy, which was discarded: try again")

// note tells of a freeze. Its maker keeps it locked, so a free lock means that the maker has died.
type note struct {
	Path   string    `json:"path"`
	Device uint64    `json:"device"`
	Until  time.Time `json:"until"`
}

// Freezer freezes filesystems, and leaves notes for the watchdog in the driver's state directory.
type Freezer struct {
	StateDir string
	Limit    time.Duration
}

// While runs work with a filesystem frozen; root is its open root directory. It fails unless the freeze held throughout.
func (f Freezer) While(ctx context.Context, root *os.File, device sys.Device, work func(context.Context) error) error {
	until := time.Now().Add(f.Limit)
	forget, err := f.leave(ctx, filepath.Base(device.Path), note{root.Name(), device.Number, until})
	if err != nil {
		return err
	}
	defer forget()
	err = sys.Step("freeze", func() error { return fs.Freeze(root) })
	if errors.Is(err, unix.EBUSY) {
		// A backup tool's hook has frozen it, and it is that hook's to thaw.
		forget()
		return errors.Join(work(ctx), checkStillFrozen(root))
	}
	if err != nil {
		return err
	}
	thaw := sync.OnceValue(func() error { return fs.Thaw(root) })
	ctx, cancel := context.WithDeadlineCause(ctx, until, ErrTooLong)
	defer cancel()
	// The limit holds even if the work hangs.
	stop := context.AfterFunc(ctx, func() { _ = thaw() })
	err = sys.Step("work under a freeze", func() error { return work(ctx) })
	inTime, thawErr := stop(), thaw()
	switch {
	case !inTime:
		return context.Cause(ctx)
	case errors.Is(thawErr, unix.EINVAL):
		return errThawed
	}
	return errors.Join(err, thawErr)
}

func checkStillFrozen(root *os.File) error {
	err := fs.Freeze(root)
	if errors.Is(err, unix.EBUSY) {
		return nil
	}
	return errors.Join(errThawed, err, fs.Thaw(root))
}

// leave writes a note that is locked from the moment when it appears.
func (f Freezer) leave(ctx context.Context, name string, n note) (forget func(), err error) {
	path := filepath.Join(f.StateDir, notesDir, name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	lock, err := sys.Own(ctx, path)
	if err != nil {
		return nil, err
	}
	forget = sync.OnceFunc(func() { _, _, _ = os.Remove(path), os.Remove(path+".json"), lock.Close() })
	text, _ := json.Marshal(n)
	err = sys.Step("note the freeze", func() error {
		if err := os.WriteFile(path, text, 0o600); err != nil {
			return err
		}
		return os.Rename(path, path+".json")
	})
	if err != nil {
		forget()
	}
	return forget, err
}

// ThawOverdue thaws each filesystem whose freezer has died or is past its limit.
func ThawOverdue(ctx context.Context, stateDir string) {
	dir := filepath.Join(stateDir, notesDir)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if path := filepath.Join(dir, entry.Name()); filepath.Ext(path) == ".json" {
			if err := sys.IgnoreMissing(thawIfOverdue(path)); err != nil {
				slog.WarnContext(ctx, "cannot thaw a filesystem", "note", path, "error", err)
			}
		}
	}
}

func thawIfOverdue(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	var n note
	// Only a power cut tears a note, and no freeze outlives that.
	_ = json.NewDecoder(file).Decode(&n)
	abandoned := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil
	opened, _ := file.Stat()
	// A maker that ends in good order removes its note, and may have left a new one since.
	if present, err := os.Stat(path); err != nil || !os.SameFile(opened, present) || !abandoned && time.Since(n.Until) < pollEvery {
		return err
	}
	root, err := fs.OpenRoot(n.Path, sys.Device{Number: n.Device})
	if sys.IgnoreMissing(err) != nil {
		return err
	}
	if root != nil {
		defer root.Close()
		if err := fs.Thaw(root); err == nil {
			slog.Warn("thawed a filesystem that the driver had left frozen", "path", n.Path)
		} else if !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	// A maker that still lives may be inside its call to freeze.
	if !abandoned {
		return nil
	}
	return os.Remove(path)
}
