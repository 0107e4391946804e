package lvm

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// knownGroup is a volume group as it was last seen. A name alone says little, since anyone with a disk can give it to a group.
type knownGroup struct {
	UUID    string   `json:"uuid"`
	Devices []string `json:"devices"`
	// Boot is the kernel's id of the boot in which the devices had those names.
	Boot string `json:"boot"`
}

func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

func groupFile(name string) string { return "group-" + name + ".json" }

// recallGroup returns nothing if the note cannot be read. The group is then searched for.
func recallGroup(state *os.Root, name string) knownGroup {
	group, err := sys.ReadJSON[knownGroup](state, groupFile(name))
	if err != nil {
		return knownGroup{}
	}
	if group.Boot != bootID() {
		group.Devices = nil
	}
	return group
}

// rememberGroup notes where a report found the group. The caller holds p.turn.
func (p *Pool) rememberGroup(found report) {
	group := knownGroup{UUID: plainUUID(found.Groups[0].UUID), Boot: bootID()}
	group.Devices = slices.Clone(found.readFrom)
	slices.Sort(group.Devices)
	p.group = group
	if noted := recallGroup(p.config.State, p.config.Group); noted.UUID == group.UUID && slices.Equal(noted.Devices, group.Devices) {
		return
	}
	if err := sys.WriteJSON(p.config.State, groupFile(p.config.Group), group, sys.SurvivesPowerCut); err != nil {
		slog.Warn("cannot note a volume group's devices", "group", p.config.Group, "error", err)
	}
}

// findReport reads the group from its known devices, and looks at others only if it is not whole there. The caller holds p.turn.
func (p *Pool) findReport(ctx context.Context) (report, error) {
	if len(p.group.Devices) > 0 {
		found, err := p.readReport(ctx, p.group.Devices)
		whole := err == nil && plainUUID(found.Groups[0].UUID) == p.group.UUID && found.Groups[0].Missing == 0
		if whole || errors.Is(err, errStalled) {
			return found, err
		}
	}
	// It was extended, or its disks were renamed.
	found, silent, err := scanDevices(ctx)
	if err != nil {
		return report{}, errs.Unavailable.Errorf("%w", err)
	}
	var result report
	devices, err := p.devicesOfGroup(found)
	if err == nil {
		result, err = p.readReport(ctx, devices)
	}
	// A change that was made without a disk that is only slow would record that disk as lost.
	if len(silent) > 0 && (err != nil || result.Groups[0].Missing > 0) {
		return report{}, errs.Unavailable.Errorf("the volume group %q may be on %s, which does not answer: check that device", p.config.Group, strings.Join(silent, ", "))
	}
	return result, err
}

// devicesOfGroup returns the devices of the group with the known UUID, or if none is known, of the only group with the pool's name.
func (p *Pool) devicesOfGroup(found []physicalVolume) ([]string, error) {
	byUUID := map[string][]string{}
	for _, device := range found {
		// A missing one is "[unknown]".
		if device.Group == p.config.Group && strings.HasPrefix(device.Name, "/") {
			uuid := plainUUID(device.GroupUUID)
			byUUID[uuid] = append(byUUID[uuid], device.Name)
		}
	}
	all := slices.Sorted(slices.Values(slices.Concat(slices.Collect(maps.Values(byUUID))...)))
	switch {
	case byUUID[p.group.UUID] != nil:
		return byUUID[p.group.UUID], nil
	case len(byUUID) == 0:
		return nil, errs.Unavailable.Errorf("the volume group %q was not found: attach its disks, or make it with vgcreate", p.config.Group)
	case p.group.UUID != "":
		return nil, errs.Unavailable.Errorf("the volume group %q on %v is not the one that held the pool: attach the right disks, or remove %s and restart the driver to use this one",
			p.config.Group, all, filepath.Join(p.config.State.Name(), groupFile(p.config.Group)))
	case len(byUUID) > 1:
		return nil, errs.Unavailable.Errorf("%d volume groups are named %q, on %v: give the others new names with `vgrename UUID NAME`", len(byUUID), p.config.Group, all)
	}
	return all, nil
}
