package lvm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

const (
	blockDevices = "/sys/class/block"
	scanTimeout  = 8 * time.Second
	scansAtOnce  = 4
)

type physicalVolume struct {
	Name      string `json:"pv_name"`
	Group     string `json:"vg_name"`
	GroupUUID string `json:"vg_uuid"`
}

// candidates returns the block devices that may hold a pool: all but those that are empty, part of another, or a tenant's.
func candidates() (devices []string, err error) {
	loops, err := loop.Scan()
	if err != nil {
		return nil, err
	}
	tenants := map[string]bool{}
	for identity, device := range loops {
		// Kubelet puts a loop device on the device of every raw block volume, whichever driver made it.
		if identity.Label == loop.VolumeLabel || identity.Inode == 0 {
			tenants[filepath.Base(device.Path)] = true
		}
	}
	entries, err := os.ReadDir(blockDevices)
	for _, entry := range entries {
		sectors, _ := os.ReadFile(filepath.Join(blockDevices, entry.Name(), "size"))
		if string(sectors) != "0\n" && !isComponent(entry.Name()) && !restsOnVolume(entry.Name(), tenants) {
			// The kernel writes a slash in a name as "!".
			devices = append(devices, "/dev/"+strings.ReplaceAll(entry.Name(), "!", "/"))
		}
	}
	return devices, err
}

// isComponent reports whether something other than LVM is built on a device, as RAID, multipath or DRBD is.
func isComponent(name string) bool {
	holders, _ := filepath.Glob(filepath.Join(blockDevices, name, "holders", "*"))
	return slices.ContainsFunc(holders, func(holder string) bool {
		uuid, _ := os.ReadFile(holder + "/dm/uuid")
		return !strings.HasPrefix(string(uuid), "LVM-")
	})
}

// restsOnVolume reports whether a device is one of the given ones or of our logical volumes, or is built on one.
func restsOnVolume(name string, volumes map[string]bool) bool {
	dir := filepath.Join(blockDevices, name)
	mapped, _ := os.ReadFile(dir + "/dm/name")
	if volumes[name] || strings.Contains(string(mapped), mapperName("", volumePrefix)) {
		return true
	}
	beneath, _ := filepath.Glob(dir + "/slaves/*")
	if _, err := os.Stat(dir + "/partition"); err == nil {
		partition, _ := filepath.EvalSymlinks(dir)
		beneath = append(beneath, filepath.Dir(partition))
	}
	return slices.ContainsFunc(beneath, func(path string) bool { return restsOnVolume(filepath.Base(path), volumes) })
}

// scans lets one search run at a time, for all pools, and holds the devices whose own scan has yet to end.
var scans struct {
	turn    sync.Mutex
	mu      sync.Mutex
	waiting map[string]bool
}

func setWaiting(device string, waiting bool) {
	scans.mu.Lock()
	defer scans.mu.Unlock()
	if scans.waiting == nil {
		scans.waiting = map[string]bool{}
	}
	scans.waiting[device] = waiting
}

func isWaiting(device string) bool {
	scans.mu.Lock()
	defer scans.mu.Unlock()
	return scans.waiting[device]
}

// scanDevices returns the node's physical volumes, and the devices that do not answer.
func scanDevices(ctx context.Context) (found []physicalVolume, silent []string, err error) {
	scans.turn.Lock()
	defer scans.turn.Unlock()
	devices, err := candidates()
	if err != nil {
		return nil, nil, err
	}
	answering := func() []string { return slices.DeleteFunc(slices.Clone(devices), isWaiting) }
	found, err = scan(ctx, answering(), func() {})
	if errors.Is(err, errStalled) {
		findSilent(ctx, answering())
		found, err = scan(ctx, answering(), func() {})
	}
	return found, slices.DeleteFunc(devices, func(device string) bool { return !isWaiting(device) }), err
}

// findSilent scans each device alone. One that does not answer is left out from then on, until it does.
func findSilent(ctx context.Context, devices []string) {
	var scanning errgroup.Group
	scanning.SetLimit(scansAtOnce)
	for _, device := range devices {
		scanning.Go(func() error {
			setWaiting(device, true)
			if _, err := scan(ctx, []string{device}, func() { setWaiting(device, false) }); errors.Is(err, errStalled) {
				slog.WarnContext(ctx, "a device does not answer, and is not searched for volume groups", "device", device)
			}
			return nil
		})
	}
	_ = scanning.Wait()
}

// scan takes no lock, so that it keeps no one waiting if it hangs. It lists a disk's clone too, so that lvm
// goes on seeing both, and refuses to guess between them.
func scan(ctx context.Context, devices []string, ended func()) ([]physicalVolume, error) {
	output, err := query(ctx, scanTimeout, ended, devices, "pvs", "--all", "--nolocking", "--reportformat", "json", "-o", "pv_name,vg_name,vg_uuid")
	var parsed struct {
		Reports []struct {
			Devices []physicalVolume `json:"pv"`
		} `json:"report"`
	}
	// One damaged group makes lvm fail, but it still reports the others.
	exited := err == nil || errors.As(err, new(*sys.ExitError))
	if parseErr := json.Unmarshal(output, &parsed); !exited || parseErr != nil || len(parsed.Reports) != 1 {
		return nil, fmt.Errorf("search for volume groups: %w", errors.Join(err, errors.New("lvm gave no report")))
	}
	return parsed.Reports[0].Devices, nil
}
