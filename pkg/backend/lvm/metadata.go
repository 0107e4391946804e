package lvm

import (
	"errors"
	"fmt"
	"regexp"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/size"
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
