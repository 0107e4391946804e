package fs

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// Mount is a mount that is nowhere yet. No one else sees it, and it vanishes
// with this process. Placing it is atomic, so a read-only one is never writable.
type Mount struct{ fd int }

func openContext(t Type) (int, error) {
	context, err := unix.Fsopen(t.Name(), unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, fmt.Errorf("the kernel offers no %s (%w): run `modprobe %[1]s` on the node", t.Name(), err)
	}
	return context, nil
}

// CheckKernel fails if the kernel cannot mount that type. Asking makes it load the module.
func CheckKernel(t Type) error {
	context, err := openContext(t)
	if err != nil {
		return err
	}
	return unix.Close(context)
}

// configure gives the kernel one option.
func configure(context int, option string) error {
	name, value, hasValue := strings.Cut(option, "=")
	if hasValue {
		return unix.FsconfigSetString(context, name, strings.Trim(value, `"`))
	}
	return unix.FsconfigSetFlag(context, name)
}

// reconfigure changes options of a mounted filesystem. Even with none, it fails with EBUSY if that is frozen.
func reconfigure(root *os.File, options ...string) error {
	context, err := unix.Fspick(int(root.Fd()), "", unix.FSPICK_CLOEXEC|unix.FSPICK_EMPTY_PATH)
	if err != nil {
		return err
	}
	defer unix.Close(context)
	for _, option := range options {
		if err := configure(context, option); err != nil {
			return err
		}
	}
	return sys.Step("reconfigure", func() error { return unix.FsconfigReconfigure(context) })
}

// Open mounts a filesystem with the given options, or joins its existing mounts.
// The extra options then apply to this mount alone.
func Open(t Type, device sys.Device, options, extra Options) (Mount, error) {
	context, err := openContext(t)
	if err != nil {
		return Mount{}, err
	}
	defer unix.Close(context)
	if err := unix.FsconfigSetString(context, "source", device.Path); err != nil {
		return Mount{}, err
	}
	shared := options.forFilesystem()
	if options.ReadOnly() {
		shared = append(shared, "ro")
	}
	for _, option := range slices.Concat(t.defaults(), shared) {
		if err := configure(context, option); err != nil {
			return Mount{}, errs.Invalid.Errorf("%s refuses the mount option %.40q: correct or remove it", t.Name(), optionName(option))
		}
	}
	var names []string
	for _, option := range shared {
		names = append(names, optionName(option))
	}
	var mount Mount
	err = sys.Step("mount "+t.Name(), func() (err error) {
		if err = unix.FsconfigCreate(context); err == nil {
			mount.fd, err = unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, slices.Concat(options, extra).attributes())
		}
		return err
	})
	switch {
	case errors.Is(err, unix.EBUSY):
		return Mount{}, errs.Precondition.Errorf("%s is mounted elsewhere with another read-only setting, or a program holds it: release it first", device.Path)
	case errors.Is(err, unix.EINVAL) && len(names) > 0:
		return Mount{}, fmt.Errorf("%w: check the mount options %.200q and the kernel's log", err, names)
	case errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EUCLEAN) || errors.Is(err, unix.EBADMSG) || errors.Is(err, unix.EIO):
		return Mount{}, errs.Damaged.Errorf("%w: the kernel's log has the reason, and docs/recovery.md the repair", err)
	}
	return mount, err
}

// OpenNode makes a mount of a device's node, to be placed on a file.
func OpenNode(device sys.Device) (Mount, error) {
	fd, err := unix.OpenTree(unix.AT_FDCWD, device.Path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return Mount{}, fmt.Errorf("bind %s: %w", device.Path, err)
	}
	return Mount{fd}, nil
}

// Place attaches the mount at path.
func (m Mount) Place(path string) error {
	return sys.Step("place mount", func() error {
		return unix.MoveMount(m.fd, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH)
	})
}

// Root opens the mount's root directory.
func (m Mount) Root() (*os.File, error) {
	fd, err := unix.Openat(m.fd, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the filesystem's root: %w", err)
	}
	return os.NewFile(uintptr(fd), "root"), nil
}

// Close unmounts, unless the mount was placed.
func (m Mount) Close() { _ = unix.Close(m.fd) }

// Unmount removes the mount at path. One that is in use stays, and the error is errs.InUse.
func Unmount(path string) error {
	err := sys.Step("unmount", func() error {
		return sys.WhileBusy(func() error { return unix.Unmount(path, unix.UMOUNT_NOFOLLOW) })
	})
	if errors.Is(err, unix.EBUSY) {
		return errs.InUse.Errorf("a process still uses %s: end it first", path)
	}
	return err
}
