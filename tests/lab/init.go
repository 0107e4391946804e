package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// GuestShared is where a guest sees Guest.Shared.
	GuestShared = "/lab"
	// GuestScratch is where it mounts Guest.Scratch.
	GuestScratch = "/scratch"
)

// The guest has no udev and no dmeventd.
const lvmSettings = `activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }
devices { obtain_device_list_from_udev = 0 use_devicesfile = 0 }
global { notify_dbus = 0 }
`

func init() {
	if os.Getenv("HEADROOM_LAB_INIT") == "" {
		return
	}
	var result string
	if err := runOrders(); err != nil {
		result = err.Error()
	}
	if err := os.WriteFile(filepath.Join(GuestShared, resultFile), []byte(result), 0o600); err != nil {
		fmt.Println(err)
	}
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_POWER_OFF)
}

func runOrders() error {
	var given orders
	encoded, err := os.ReadFile(filepath.Join(GuestShared, ordersFile))
	if err := errors.Join(err, json.Unmarshal(encoded, &given)); err != nil {
		return err
	}
	if err := prepareGuest(given.Modules); err != nil {
		return err
	}
	ports, _ := filepath.Glob("/dev/vport*p1")
	if len(ports) != 1 {
		return fmt.Errorf("found %d output ports", len(ports))
	}
	port, err := os.OpenFile(ports[0], os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer port.Close()
	given.Env = append(given.Env, "DM_DISABLE_UDEV=1", "TMPDIR=/tmp", passVariable+"="+guestPass, sharedVariable+"="+GuestShared)
	// Through a pipe, because the port takes one writer and short writes only.
	return given.command(context.Background(), io.MultiWriter(port)).Run()
}

func prepareGuest(modules string) error {
	for _, mount := range [][2]string{{"/proc", "proc"}, {"/sys", "sysfs"}, {"/dev", "devtmpfs"}, {"/run", "tmpfs"}} {
		if err := MountAt(mount[0], mount[1], mount[1], ""); err != nil {
			return err
		}
	}
	err := errors.Join(
		os.Setenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
		os.MkdirAll("/lib/modules", 0o755), unix.Mount(modules, "/lib/modules", "", unix.MS_BIND, ""),
		MountAt("/etc/lvm", "tmpfs", "tmpfs", ""), os.WriteFile("/etc/lvm/lvm.conf", []byte(lvmSettings), 0o644),
	)
	if err != nil {
		return err
	}
	// With no udev, nothing else makes their control nodes. A kernel may have them built in.
	_, _ = Command(context.Background(), "modprobe", "-a", "loop", "dm_mod")
	if _, err := Command(context.Background(), "/bin/busybox", "ip", "link", "set", "lo", "up"); err != nil {
		return err
	}
	return MountAt(GuestScratch, "/dev/vda", "ext4", "noinit_itable")
}
