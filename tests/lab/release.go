package lab

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

// Mounted returns the mount points under dir, newest first.
func Mounted(dir string) ([]string, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	var points []string
	for _, mount := range slices.Backward(mounts) {
		points = append(points, mount.Mountpoint)
	}
	return points, err
}

// Devices returns the devices that rest on files under dir, however indirectly.
// Each comes before those that it rests on.
func Devices(dir string) ([]sys.Device, error) {
	loops, err := loop.Scan()
	if err != nil {
		return nil, err
	}
	var found []sys.Device
	var visit func(sys.Device)
	visit = func(device sys.Device) {
		if slices.Contains(found, device) {
			return
		}
		for identity, above := range loops {
			if identity.Device == device.Number {
				visit(above)
			}
		}
		holders, _ := os.ReadDir(filepath.Join("/sys/block", filepath.Base(device.Path), "holders"))
		for _, holder := range holders {
			if above, err := sys.DeviceNamed(holder.Name()); err == nil {
				visit(above)
			}
		}
		found = append(found, device)
	}
	files := filesUnder(dir)
	for identity, device := range loops {
		if files[identity.Backing] {
			visit(device)
		}
	}
	return found, nil
}

// filesUnder does not enter other filesystems.
func filesUnder(dir string) map[loop.Backing]bool {
	files := map[loop.Backing]bool{}
	var top unix.Stat_t
	_ = unix.Stat(dir, &top)
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return fs.SkipDir
		}
		if info, err := entry.Info(); err == nil {
			stat, _ := info.Sys().(*syscall.Stat_t)
			if stat.Dev != top.Dev && entry.IsDir() {
				return fs.SkipDir
			}
			files[loop.Backing{Device: stat.Dev, Inode: stat.Ino}] = true
		}
		return nil
	})
	return files
}

// Release removes the mounts under dir and the devices that rest on its files, and nothing else.
func Release(dir string) error {
	// A file on btrfs does not name its disk, so the devices on such files can be found only while that is mounted.
	var onBtrfs []sys.Device
	mounts, _ := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	for _, mount := range mounts {
		if mount.FSType == "btrfs" {
			found, _ := Devices(mount.Mountpoint)
			onBtrfs = append(onBtrfs, found...)
		}
	}
	points, err := Mounted(dir)
	for _, point := range points {
		err = errors.Join(err, unix.Unmount(point, unix.MNT_DETACH))
	}
	devices, scanErr := Devices(dir)
	for _, device := range append(onBtrfs, devices...) {
		err = errors.Join(err, remove(device))
	}
	loop.AwaitRemovals()
	return errors.Join(err, scanErr)
}

func remove(device sys.Device) (err error) {
	if name, notMapped := device.Attribute("dm/name"); notMapped == nil {
		_, err = Command(context.Background(), "dmsetup", "remove", "--retry", name)
		// An lvm command that outlived its driver may have removed it first.
		if _, gone := device.Attribute("dm/name"); gone != nil {
			return nil //nolint:nilerr // It is gone.
		}
		return err
	}
	// The kernel takes a moment to write back and unmount what a killed namespace held.
	for range 30 {
		if err = loop.Detach(device); err == nil || !strings.HasPrefix(device.Path, "/dev/loop") {
			break
		}
	}
	return err
}
