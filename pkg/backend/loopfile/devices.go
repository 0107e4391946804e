package loopfile

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

func (p *Pool) openImage(key backend.Key, mode int) (*os.File, error) {
	image, err := p.root.OpenFile(imagePath(key), mode, 0)
	if errors.Is(err, os.ErrNotExist) {
		return nil, backend.Missing(key)
	}
	return image, err
}

func deviceOf(file *os.File, label string) (sys.Device, error) {
	identity, err := loop.Identify(file, label)
	if err != nil {
		return sys.Device{}, err
	}
	return loop.Find(identity)
}

// Attached implements backend.Backend.
func (p *Pool) Attached(key backend.Key) (sys.Device, error) {
	image, err := p.openImage(key, unix.O_PATH)
	if err != nil {
		return sys.Device{}, err
	}
	defer image.Close()
	return deviceOf(image, loop.VolumeLabel)
}

// Attach implements backend.Backend.
func (p *Pool) Attach(ctx context.Context, key backend.Key) (sys.Device, error) {
	if !p.config.Thin {
		if err := p.makeThick(ctx, key); err != nil {
			return sys.Device{}, err
		}
	}
	image, err := p.openImage(key, os.O_RDWR)
	if err != nil {
		return sys.Device{}, err
	}
	defer image.Close()
	info, err := image.Stat()
	if err != nil {
		return sys.Device{}, err
	}
	record, err := p.readRecord(key, info)
	if err != nil {
		return sys.Device{}, err
	}
	// A volume keeps its sector size, even where direct I/O needs a larger one.
	buffered := record.SectorSize < p.traits.Load().sectorSize
	return p.attachFile(image, loop.Config{Label: loop.VolumeLabel, SectorSize: record.SectorSize, Buffered: buffered})
}

// attachFile returns the one loop device of a file, with the queue settings that keep its promises.
func (p *Pool) attachFile(file *os.File, config loop.Config) (sys.Device, error) {
	device, err := deviceOf(file, config.Label)
	if err != nil {
		return sys.Device{}, err
	}
	if device.Exists() {
		err = loop.Keep(device)
	} else if err = refuseForeignDevice(file); err == nil {
		device, err = loop.Attach(file, config)
	}
	if err != nil {
		return sys.Device{}, err
	}
	// Under "write through", the kernel drops the flush that fsync depends on.
	err = device.EnsureAttribute("queue/write_cache", "write back")
	if err == nil && !p.config.Thin {
		err = device.EnsureAttribute("queue/discard_max_bytes", "0")
	}
	if err != nil {
		return sys.Device{}, errors.Join(err, loop.Detach(device))
	}
	return device, nil
}

// refuseForeignDevice fails if someone else has a loop device on the file. Two would corrupt it.
func refuseForeignDevice(file *os.File) error {
	// A write lease is granted only to a file's sole user, which saves looking at every device.
	if _, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_WRLCK); err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
		return err
	}
	own, err := loop.Identify(file, "")
	if err != nil {
		return err
	}
	devices, err := loop.Scan()
	for identity, device := range devices {
		if identity.Backing == own.Backing {
			return errs.InUse.Errorf("its image is attached to %s: unmount that and run `losetup -d %[1]s`", device.Path)
		}
	}
	return err
}

func resizeDevice(image *os.File, want int64) error {
	device, err := deviceOf(image, loop.VolumeLabel)
	if err != nil || !device.Exists() {
		return err
	}
	return loop.Grow(device, want)
}

// Detach implements backend.Backend.
func (p *Pool) Detach(_ context.Context, key backend.Key) error {
	device, err := p.Attached(key)
	if err != nil || !device.Exists() {
		return err
	}
	return loop.Detach(device)
}

// release makes sure that no loop device, ours or another's, is left on a volume.
func (p *Pool) release(ctx context.Context, key backend.Key) error {
	image, err := p.openImage(key, os.O_RDONLY)
	if errors.Is(err, errs.NotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	defer image.Close()
	if err := p.Detach(ctx, key); err != nil {
		return err
	}
	return refuseForeignDevice(image)
}
