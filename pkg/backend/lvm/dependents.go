package lvm

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// lvremove takes with a volume every snapshot that needs it, whoever made that. This selects the volumes that have none.
const withoutDependents = "!(lv_role={thickorigin}||lv_role={extthinorigin})"

// foreignDependents finds other people's snapshots that cannot outlive their origins. A thin one in its origin's pool can.
func (r report) foreignDependents() map[string]string {
	thinPools := map[string]string{}
	for _, volume := range r.Volumes {
		if volume.isThin() {
			thinPools[volume.Name] = volume.ThinPool
		}
	}
	dependents := map[string]string{}
	for _, volume := range r.Volumes {
		_, ours := decodeTags(volume.Tags)
		independent := volume.isThin() && thinPools[volume.Origin] == volume.ThinPool
		if volume.Origin != "" && !ours && !independent {
			dependents[volume.Origin] = volume.Name
		}
	}
	return dependents
}

// refuseDependents fails if removing or wiping a volume would destroy someone else's snapshot.
func (p *Pool) refuseDependents(ctx context.Context, volume logicalVolume) error {
	own, err := p.mappingOf(volume)
	if err != nil {
		return err
	}
	layer, err := askMapper(question{command: unix.DM_DEV_STATUS, uuid: p.mapperUUID(volume.UUID) + "-real"})
	if err != nil {
		return err
	}
	// An active origin has a layer beneath it, or else is read-only. So the usual case needs no command.
	if own.device.Exists() && !own.readOnly && !layer.device.Exists() {
		return nil
	}
	if err := p.Refresh(ctx); err != nil {
		return err
	}
	return p.knownDependent(volume)
}

func (p *Pool) knownDependent(volume logicalVolume) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if name, ok := p.inventory.dependents[volume.Name]; ok {
		return errs.InUse.Errorf("the snapshot %s, which the driver did not make, depends on it: this goes on once you have run `lvremove %[1]s`", p.fullName(name))
	}
	return nil
}
