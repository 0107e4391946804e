package sys

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Device is a block device. The zero value is no device.
type Device struct {
	Path   string
	Number uint64
}

// DeviceNamed returns the device that the kernel calls name, such as loop7 or dm-3.
func DeviceNamed(name string) (Device, error) {
	text, err := os.ReadFile(filepath.Join("/sys/block", name, "dev"))
	if err != nil {
		return Device{}, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(text), "%d:%d", &major, &minor); err != nil {
		return Device{}, fmt.Errorf("device number of %s: %w", name, err)
	}
	device := Device{Path: "/dev/" + name, Number: unix.Mkdev(major, minor)}
	// A container's /dev lacks the devices that were made after it started.
	if _, err := os.Lstat(device.Path); errors.Is(err, os.ErrNotExist) {
		if err := unix.Mknod(device.Path, unix.S_IFBLK|0o600, int(device.Number)); err != nil && !errors.Is(err, unix.EEXIST) {
			return Device{}, fmt.Errorf("make the node %s: %w", device.Path, err)
		}
	}
	return device, nil
}

// Exists reports whether d is a device at all.
func (d Device) Exists() bool { return d.Number != 0 }

func (d Device) sysfs(attribute string) string {
	return fmt.Sprintf("/sys/dev/block/%d:%d/%s", unix.Major(d.Number), unix.Minor(d.Number), attribute)
}

// Attribute reads one of the device's sysfs files.
func (d Device) Attribute(name string) (string, error) {
	text, err := os.ReadFile(d.sysfs(name))
	return strings.TrimSpace(string(text)), err
}

// IntAttribute reads a numeric sysfs file.
func (d Device) IntAttribute(name string) (int64, error) {
	text, err := d.Attribute(name)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(text, 10, 64)
}

// EnsureAttribute writes a sysfs file unless it has that value. A write stalls the device's queue.
func (d Device) EnsureAttribute(name, value string) error {
	if present, err := d.Attribute(name); err != nil || present == value {
		return err
	}
	err := Step("set "+name, func() error { return os.WriteFile(d.sysfs(name), []byte(value), 0) })
	if errors.Is(err, unix.EROFS) {
		// It is not wrapped, so that no caller takes it for a read-only disk.
		return fmt.Errorf("cannot set %s of %s, because /sys is read-only: mount the host's /sys in the container, as the chart does", name, d.Path)
	}
	return err
}

// Size returns the size that the kernel serves now.
func (d Device) Size() (int64, error) {
	sectors, err := d.IntAttribute("size")
	return sectors * 512, err
}

// CheckSize fails unless the kernel serves at least want bytes, in whole sectors.
func (d Device) CheckSize(want int64) error {
	present, err := d.Size()
	if err == nil && present < want/512*512 {
		return fmt.Errorf("%s has %d bytes and should have %d", d.Path, present, want)
	}
	return err
}

// Claimed reports whether a mount, in any namespace, or another exclusive user has the device.
func (d Device) Claimed() bool {
	file, err := os.OpenFile(d.Path, os.O_RDONLY|unix.O_EXCL, 0)
	if err == nil {
		_ = file.Close()
	}
	return errors.Is(err, unix.EBUSY)
}

// Ioctl issues a request whose argument is a pointer.
func Ioctl[T any](file *os.File, request uintptr, argument *T) error {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(unsafe.Pointer(argument)))
	runtime.KeepAlive(file)
	if errno != 0 {
		return errno
	}
	return nil
}

// HasCapability reports whether this process holds a capability such as unix.CAP_SYS_ADMIN.
func HasCapability(capability int) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0
}
