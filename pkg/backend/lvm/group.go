package lvm

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// knownGroup is a volume group as it was last seen. A name alone says little, since anyone with a disk can give it to a group.
type knownGroup struct {
	UUID    string   `json:"uuid"`
	Devices []string `json:"devices"`
}

func groupFile(name string) string { return "group-" + name + ".json" }

// recallGroup returns nothing if the note cannot be read. The group is then searched for.
func recallGroup(state *os.Root, name string) knownGroup {
	group, err := sys.ReadJSON[knownGroup](state, groupFile(name))
	if err != nil {
		return knownGroup{}
	}
	return group
}

// rememberGroup notes where a report found the group. The caller holds p.turn.
func (p *Pool) rememberGroup(found report) {
	group := knownGroup{UUID: plainUUID(found.Groups[0].UUID)}
	for _, device := range found.Devices {
		// A missing one is "[unknown]".
		if strings.HasPrefix(device.Name, "/") {
			group.Devices = append(group.Devices, device.Name)
		}
	}
	slices.Sort(group.Devices)
	if group.UUID == p.group.UUID && slices.Equal(group.Devices, p.group.Devices) {
		return
	}
	p.group = group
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
	devices, err := p.searchGroup(ctx)
	if err != nil {
		return report{}, errs.Unavailable.Errorf("%w", err)
	}
	return p.readReport(ctx, devices)
}

// searchGroup returns the devices of the group with the known UUID, or else of the only group with the pool's name.
func (p *Pool) searchGroup(ctx context.Context) ([]string, error) {
	found, silent, err := scanDevices(ctx)
	if err != nil {
		return nil, err
	}
	byUUID := map[string][]string{}
	for _, device := range found {
		if device.Group == p.config.Group && strings.HasPrefix(device.Name, "/") {
			uuid := plainUUID(device.GroupUUID)
			byUUID[uuid] = append(byUUID[uuid], device.Name)
		}
	}
	groups := slices.Collect(maps.Values(byUUID))
	switch {
	case byUUID[p.group.UUID] != nil:
		return byUUID[p.group.UUID], nil
	case len(silent) > 0 && (len(groups) == 0 || p.group.UUID != ""):
		return nil, errs.Unavailable.Errorf("the volume group %q may be on %s, which does not answer: check that device", p.config.Group, strings.Join(silent, ", "))
	case len(groups) == 0:
		return nil, errs.Unavailable.Errorf("the volume group %q was not found: attach its disks, or make it with vgcreate", p.config.Group)
	case len(groups) > 1:
		return nil, errs.Unavailable.Errorf("%d volume groups are named %q, on %v: give the others new names with `vgrename UUID NAME`",
			len(groups), p.config.Group, slices.Sorted(slices.Values(slices.Concat(groups...))))
	}
	return groups[0], nil
}
