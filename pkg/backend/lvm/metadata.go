package lvm

import (
	"context"
	"errors"
	"fmt"
	"regexp"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// LVM describes a group in one text, which must fit in an area of fixed size on its disks.
const (
	// volumeText and segmentText are above what a volume without its tags, and one more growth, add to it.
	volumeText, segmentText = 512, 256
	// keptForDeleting lets a volume be renamed for its wipe. keptForGrowing lets volumes grow after the last was made.
	keptForDeleting, keptForGrowing = 2 * size.KiB, 16 * size.KiB
)

var (
	errMetadataFull  = errors.New("the volume group's metadata area is full")
	metadataTooLarge = regexp.MustCompile(`exceeds maximum metadata size|too large for circular buffer|metadata too large`)
)

func (p *Pool) metadataAdvice() string {
	return fmt.Sprintf("remove logical volumes from %s, or move it to disks that were made with a larger `pvcreate --metadatasize`", p.config.Group)
}

// limitByMetadata takes from the space what the group could not record.
func (p *Pool) limitByMetadata(space *backend.Space, free int64) {
	if free >= keptForGrowing {
		return
	}
	space.Closed = errMetadataFull.Error() + ": " + p.metadataAdvice()
	if free < keptForDeleting {
		space.Free, space.Returning, space.Shortage = 0, 0, space.Closed
	}
}

func wipeNote(volume logicalVolume) string { return "wiping-" + plainUUID(volume.UUID) + ".json" }

// wipeInPlace is for a volume whose name for wiping does not fit, so that only its removal makes room.
// A note keeps it from use if the wipe is cut short.
func (p *Pool) wipeInPlace(ctx context.Context, volume logicalVolume) error {
	if err := sys.WriteJSON(p.config.State, wipeNote(volume), volume.Name, sys.SurvivesPowerCut); err != nil {
		return err
	}
	if err := p.wipe(ctx, volume); err != nil {
		return err
	}
	return p.config.State.Remove(wipeNote(volume))
}

func (p *Pool) checkNotWiped(volume logicalVolume) error {
	if _, err := p.config.State.Stat(wipeNote(volume)); err == nil {
		return errs.Damaged.Errorf("its deletion has begun, and it is partly wiped: delete it again")
	}
	return nil
}
