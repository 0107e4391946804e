package fs

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

// ErrRecorded says that a copy was not mounted, because its superblock tells of damage.
var ErrRecorded = errs.Damaged.Errorf("the filesystem has recorded errors")

// visit is given the open root of a mount that no one else sees, and its device.
type visit func(root *os.File, device sys.Device) error

// Settle replays the journal of a copy, in a file or on a device, and unmounts it cleanly.
func Settle(t Type, path string) error {
	return visitCopy(t, path, func(*os.File, sys.Device) error { return nil })
}

// GrowCopy is Settle, and also makes the filesystem fill its file or device.
func GrowCopy(t Type, path string) error {
	return visitCopy(t, path, func(root *os.File, device sys.Device) error {
		geometry, err := t.live(root, device)
		if err != nil {
			return err
		}
		if bytes, _ := device.Size(); bytes > geometry.MaxBytes {
			return errs.OutOfRange.Errorf("the source's %s can grow to at most %s: ask for that", t.Name(), size.Format(geometry.MaxBytes))
		}
		if err := t.resume(root, device); err != nil {
			return err
		}
		return Grow(t, root, device)
	})
}

func visitCopy(t Type, path string, use visit) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if stat, _ := info.Sys().(*syscall.Stat_t); !info.Mode().IsRegular() {
		return visitDevice(t, sys.Device{Path: path, Number: stat.Rdev}, nil, use)
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return visitFile(t, file, nil, use)
}

func visitFile(t Type, file *os.File, options Options, use visit) error {
	config := loop.Config{Label: "headroom-copy", SectorSize: 4096, ReadOnly: options.ReadOnly()}
	return loop.Borrow(file, config, func(device sys.Device) error { return visitDevice(t, device, options, use) })
}

func visitDevice(t Type, device sys.Device, options Options, use visit) error {
	geometry, err := Inspect(t, device)
	if err == nil && geometry.HasErrors {
		err = ErrRecorded
	}
	if err != nil {
		return err
	}
	mount, err := Open(t, device, options, nil)
	if err != nil {
		return err
	}
	root, err := mount.Root()
	if err == nil {
		err = errors.Join(use(root, device), root.Close())
	}
	mount.Close()
	// A child process that is just starting holds the mount for a moment longer.
	return errors.Join(err, sys.WhileBusy(func() error {
		if device.Claimed() {
			return unix.EBUSY
		}
		return nil
	}))
}
