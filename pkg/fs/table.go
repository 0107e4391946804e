package fs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// MountedAt returns the number of the device whose filesystem, or whose node,
// is mounted at path, or 0 if path is no mount point.
func MountedAt(path string) (uint64, error) {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
	switch {
	case errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENOTDIR):
		return 0, nil
	case errors.Is(err, unix.EIO):
		return listedAt(path)
	case err != nil:
		return 0, fmt.Errorf("inspect %s: %w", path, err)
	case stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0:
		return 0, nil
	case stat.Mode&unix.S_IFMT == unix.S_IFBLK:
		return unix.Mkdev(stat.Rdev_major, stat.Rdev_minor), nil
	}
	return unix.Mkdev(stat.Dev_major, stat.Dev_minor), nil
}

// listedAt reads the whole mount table. An xfs that has shut down answers nothing else.
func listedAt(path string) (uint64, error) {
	parent, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return 0, err
	}
	path = filepath.Join(parent, filepath.Base(path))
	mounts, err := mountinfo.GetMounts(func(mount *mountinfo.Info) (skip, stop bool) { return mount.Mountpoint != path, false })
	if err != nil || len(mounts) == 0 {
		return 0, err
	}
	top := mounts[len(mounts)-1]
	return unix.Mkdev(uint32(top.Major), uint32(top.Minor)), nil
}

// BoundAt returns a place where the device's node is mounted, or "". It reads the whole mount table.
func BoundAt(device sys.Device) (string, error) {
	mounts, err := mountinfo.GetMounts(func(mount *mountinfo.Info) (skip, stop bool) {
		found := mount.Root == "/"+filepath.Base(device.Path)
		return !found, found
	})
	if len(mounts) == 0 {
		return "", err
	}
	return mounts[0].Mountpoint, nil
}

// OpenRoot opens path if it is the root of the filesystem on device, and returns nil if not.
func OpenRoot(path string, device sys.Device) (*os.File, error) {
	if mounted, err := MountedAt(path); err != nil || mounted != device.Number {
		return nil, err
	}
	root, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	// An unmount may have come between, and what lies beneath is the node's own disk.
	var stat unix.Stat_t
	if err := unix.Fstat(int(root.Fd()), &stat); err != nil || stat.Dev != device.Number {
		return nil, errors.Join(err, root.Close())
	}
	return root, nil
}

// Count is how much of something a filesystem has.
type Count struct{ Total, Used, Available int64 }

// Usage is how full a filesystem is.
type Usage struct {
	Bytes, Inodes Count
	ReadOnly      bool
}

// Measure returns the usage of the filesystem that holds an open file.
func Measure(root *os.File) (Usage, error) {
	var stat unix.Statfs_t
	if err := unix.Fstatfs(int(root.Fd()), &stat); err != nil {
		return Usage{}, fmt.Errorf("statfs: %w", err)
	}
	return usageOf(&stat), nil
}

// MeasurePath is Measure by one system call, which holds nothing open. It does not check what is mounted at path.
func MeasurePath(path string) (Usage, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(path, &stat)
	return usageOf(&stat), err
}

func usageOf(stat *unix.Statfs_t) Usage {
	return Usage{
		Bytes:    Count{int64(stat.Blocks) * stat.Frsize, int64(stat.Blocks-stat.Bfree) * stat.Frsize, int64(stat.Bavail) * stat.Frsize},
		Inodes:   Count{int64(stat.Files), int64(stat.Files - stat.Ffree), int64(stat.Ffree)},
		ReadOnly: stat.Flags&unix.ST_RDONLY != 0,
	}
}
