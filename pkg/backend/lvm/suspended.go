package lvm

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Suspended returns GROUP/NAME of the groups' volumes whose I/O is held. It asks only the kernel, and owns no pool.
func Suspended(groups ...string) (names []string) {
	devices, _ := os.ReadDir("/sys/block")
	for _, device := range devices {
		attribute := func(name string) string {
			text, _ := os.ReadFile(filepath.Join("/sys/block", device.Name(), "dm", name))
			return strings.TrimSpace(string(text))
		}
		if !strings.HasPrefix(device.Name(), "dm-") || attribute("suspended") != "1" {
			continue
		}
		// Under a snapshot, a volume's blocks are in a layer of their own.
		name := strings.TrimSuffix(attribute("name"), "-real")
		for _, group := range groups {
			if key, ok := keyAfter(mapperName(group, volumePrefix), name); ok {
				names = append(names, group+"/"+volumeName(key))
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// Resume finishes what a killed lvm command began on a volume. It waits for one that is still running.
// state is the driver's state directory.
func Resume(ctx context.Context, state, fullName string) error {
	root, err := os.OpenRoot(state)
	if err != nil {
		return err
	}
	defer root.Close()
	name, _, _ := strings.Cut(fullName, "/")
	refresh := func(devices []string) error { return command(devices, "lvchange", "--refresh", fullName).Run(ctx) }
	if devices := recallGroup(root, name).Devices; len(devices) > 0 && refresh(devices) == nil {
		return nil
	}
	// The note may be out of date.
	devices, err := candidates()
	if err != nil {
		return err
	}
	return refresh(devices)
}
