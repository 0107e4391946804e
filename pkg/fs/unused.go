package fs

import (
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const (
	getSpaceMap = 0xc0c0583b // FS_IOC_GETFSMAP

	specialOwner, lastRecord = 0x10, 0x20
	ownerFree                = 1
)

// spaceRecord is struct fsmap.
type spaceRecord struct {
	device, flags                uint32
	start, owner, offset, length uint64
	_                            [3]uint64
}

// MarkUnused marks the blocks that a mounted filesystem has free. Nothing may be writing to it.
func MarkUnused(root *os.File, into *blocks.Map) error {
	request := new(struct {
		_, _, room, found uint32
		_                 [6]uint64
		from, to          spaceRecord
		records           [1024]spaceRecord
	})
	request.room = uint32(len(request.records))
	request.to = spaceRecord{device: math.MaxUint32, flags: math.MaxUint32, start: math.MaxUint64, owner: math.MaxUint64, offset: math.MaxUint64}
	for {
		if err := sys.Ioctl(root, getSpaceMap, request); err != nil {
			return fmt.Errorf("read the map of free space: %w", err)
		}
		for _, record := range request.records[:request.found] {
			if record.flags&specialOwner != 0 && record.owner == ownerFree {
				into.Mark(int64(record.start), int64(record.length), blocks.Unused)
			}
			request.from = record
		}
		if request.found == 0 || request.from.flags&lastRecord != 0 {
			return nil
		}
	}
}

// MapsWhileFrozen reports whether MarkUnused returns on a frozen filesystem. An older xfs waits for the thaw.
func MapsWhileFrozen(t Type) bool {
	var system unix.Utsname
	_ = unix.Uname(&system)
	kernel, err := version.ParseGeneric(unix.ByteSliceToString(system.Release[:]))
	return t.Name() == Ext4.Name() || err == nil && kernel.AtLeast(version.MajorMinor(6, 1))
}
