// Package loop attaches, resizes and detaches loop devices by ioctl.
package loop

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const controlPath = "/dev/loop-control"

// Config is how a file is attached.
type Config struct {
	// Label tells our devices from others on the same file. At most 63 bytes.
	Label      string
	SectorSize int64
	ReadOnly   bool
	// Buffered is for a filesystem that takes no direct I/O of single sectors, which the kernel does not always know.
	Buffered bool
}

// Check fails if this process cannot make loop devices.
func Check() error {
	control, err := os.OpenFile(controlPath, os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("%w: run `modprobe loop`, and give a container the host's /dev", err)
	}
	return control.Close()
}

// Attach puts a new loop device on backing, with direct I/O where the kernel allows it.
// The device is made fresh, because a used one keeps queue settings that can lose writes.
func Attach(backing *os.File, config Config) (sys.Device, error) {
	identity, err := Identify(backing, config.Label)
	if err != nil {
		return sys.Device{}, err
	}
	device, held, err := configure(backing, config, 0)
	if err != nil {
		return sys.Device{}, err
	}
	known.Store(identity, device)
	// While a file has even one cached page, such as mkfs leaves, each direct write to it takes a slow path.
	_ = unix.Fadvise(int(backing.Fd()), 0, 0, unix.FADV_DONTNEED)
	return device, held.Close()
}

// configure returns the new device, and its node still open.
func configure(backing *os.File, config Config, flags uint32) (device sys.Device, held *os.File, err error) {
	settings := unix.LoopConfig{Fd: uint32(backing.Fd()), Size: uint32(config.SectorSize)}
	settings.Info.Flags = flags
	if !config.Buffered {
		settings.Info.Flags |= unix.LO_FLAGS_DIRECT_IO
	}
	if config.ReadOnly {
		settings.Info.Flags |= unix.LO_FLAGS_READ_ONLY
	}
	copy(settings.Info.File_name[:unix.LO_NAME_SIZE-1], config.Label)
	err = sys.Step("attach loop device", func() error {
		// EBUSY means that another process took the new device first.
		return sys.WhileBusy(func() error {
			number, err := add()
			if err != nil {
				return err
			}
			if device, err = sys.DeviceNamed("loop" + strconv.Itoa(number)); err == nil {
				held, err = os.OpenFile(device.Path, os.O_RDWR, 0)
			}
			if err == nil {
				err = unix.IoctlLoopConfigure(int(held.Fd()), &settings)
			}
			if err != nil {
				_ = held.Close()
				_, _ = control(unix.LOOP_CTL_REMOVE, number)
			}
			return err
		})
	})
	return device, held, err
}

// add makes a device that did not exist, and returns its number.
func add() (int, error) {
	const anyNumber = -1
	number, err := control(unix.LOOP_CTL_ADD, anyNumber)
	// Before Linux 5.14, "any" fails for as long as some device is free.
	for next := 0; errors.Is(err, unix.EEXIST); next++ {
		number, err = control(unix.LOOP_CTL_ADD, next)
	}
	return number, err
}

// Grow makes the device follow its backing, which has grown to at least want bytes.
func Grow(device sys.Device, want int64) error {
	if present, err := device.Size(); err != nil || present >= want {
		return err
	}
	err := sys.Step("resize loop device", func() error {
		// Read-only, because closing a writable device makes udev probe it.
		return withDevice(device, os.O_RDONLY, func(fd int) error { return unix.IoctlSetInt(fd, unix.LOOP_SET_CAPACITY, 0) })
	})
	if err != nil {
		return err
	}
	return device.CheckSize(want)
}

// Detach removes a device. One that is mounted or open stays as it is, and the error is errs.InUse.
func Detach(device sys.Device) error {
	identity, attached, err := identityOf(device)
	if err != nil || !attached {
		return err
	}
	err = sys.Step("detach loop device", func() error {
		return sys.WhileBusy(func() error { return detachIfIdle(device, identity) })
	})
	if errors.Is(err, unix.EBUSY) {
		return errs.InUse.Errorf("%s is mounted or open", device.Path)
	}
	if err != nil {
		return err
	}
	known.Delete(identity)
	// Removal keeps our queue settings from reaching the number's next user.
	remove(device)
	return nil
}

// removing is held for reading by each removal that is under way.
var removing sync.RWMutex

// remove goes on in the background: the kernel hides the device at once, and then takes tens of
// milliseconds to free it. It is refused only if the device's next user has already come.
func remove(device sys.Device) {
	if number, err := strconv.Atoi(strings.TrimPrefix(device.Path, "/dev/loop")); err == nil {
		removing.RLock()
		go func() {
			defer removing.RUnlock()
			_, _ = control(unix.LOOP_CTL_REMOVE, number)
		}()
	}
}

// AwaitRemovals is for a process that is about to end.
func AwaitRemovals() {
	removing.Lock()
	defer removing.Unlock()
}

// detachIfIdle undoes the kernel's habit of accepting the detach of a busy device and doing it later.
func detachIfIdle(device sys.Device, identity Identity) error {
	if device.Claimed() {
		return unix.EBUSY
	}
	err := whileAttached(device, identity, func(fd int, _ *unix.LoopInfo64) error {
		return unix.IoctlSetInt(fd, unix.LOOP_CLR_FD, 0)
	})
	if err != nil {
		return err
	}
	return whileAttached(device, identity, func(fd int, status *unix.LoopInfo64) error {
		return errors.Join(cancelDetach(fd, status), unix.EBUSY)
	})
}

// Abandon detaches the device with that number, if it is a loop device, as soon as it is idle.
// It is for one whose file can no longer be looked at, and which would otherwise pin a dead disk.
func Abandon(number uint64) error {
	const loopMajor = 7
	path, err := os.Readlink(fmt.Sprintf("/sys/dev/block/%d:%d", loopMajor, unix.Minor(number)))
	if unix.Major(number) != loopMajor || err != nil {
		return nil //nolint:nilerr // There is no such loop device.
	}
	return sys.Step("detach loop device", func() error {
		return withDevice(sys.Device{Path: "/dev/" + filepath.Base(path)}, os.O_RDONLY, func(fd int) error { return unix.IoctlSetInt(fd, unix.LOOP_CLR_FD, 0) })
	})
}

// Keep cancels a deferred detach that a killed process left on the device.
func Keep(device sys.Device) error {
	return withStatus(device, cancelDetach)
}

func cancelDetach(fd int, status *unix.LoopInfo64) error {
	if status.Flags&unix.LO_FLAGS_AUTOCLEAR == 0 {
		return nil
	}
	status.Flags &^= unix.LO_FLAGS_AUTOCLEAR
	return unix.IoctlLoopSetStatus64(fd, status)
}

// whileAttached calls use unless the device is free or has gone to another file.
func whileAttached(device sys.Device, identity Identity, use func(fd int, status *unix.LoopInfo64) error) error {
	err := withStatus(device, func(fd int, status *unix.LoopInfo64) error {
		if identityFrom(status) != identity {
			return nil
		}
		return use(fd, status)
	})
	if isFree(err) {
		return nil
	}
	return err
}

func isFree(err error) bool { return errors.Is(err, unix.ENXIO) || errors.Is(err, os.ErrNotExist) }

func withStatus(device sys.Device, use func(fd int, status *unix.LoopInfo64) error) error {
	return withDevice(device, os.O_RDONLY, func(fd int) error {
		status, err := unix.IoctlLoopGetStatus64(fd)
		if err != nil {
			return err
		}
		return use(fd, status)
	})
}

func withDevice(device sys.Device, mode int, use func(fd int) error) error {
	fd, err := unix.Open(device.Path, mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s: %w", device.Path, err)
	}
	return errors.Join(use(fd), unix.Close(fd))
}

func control(request uintptr, number int) (int, error) {
	var result uintptr
	err := withDevice(sys.Device{Path: controlPath}, os.O_RDWR, func(fd int) error {
		var errno unix.Errno
		if result, _, errno = unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(number)); errno != 0 {
			return errno
		}
		return nil
	})
	return int(result), err
}
