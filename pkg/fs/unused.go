package fs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"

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

// MarkUnusedWhileFrozen marks the blocks that a frozen filesystem has free, or says why that cannot be known and marks none.
func MarkUnusedWhileFrozen(t Type, root *os.File, device sys.Device, image blocks.Image) error {
	if !t.mapsWhileFrozen() {
		return errors.New("this kernel would answer only after the thaw")
	}
	// Such a mount may have left the journal unplayed, or have been forced by an error.
	if state, err := Examine(t, root, device); err != nil || state.Usage.ReadOnly {
		return cmp.Or(err, errors.New("it is read-only"))
	}
	return markUnused(t, root, device, image)
}

// MarkUnusedAtRest is the same for a filesystem that is not mounted. The device is read-only, so
// nothing changes, and the kernel refuses a filesystem whose journal still knows better than its maps.
func MarkUnusedAtRest(t Type, image blocks.Image) error {
	return visitFile(t, image.File, Options{"ro"}, func(root *os.File, device sys.Device) error { return markUnused(t, root, device, image) })
}

// markUnused is the one place that decides whether to believe a map of free space. A wrong one would drop live files from a copy.
func markUnused(t Type, root *os.File, device sys.Device, image blocks.Image) error {
	marked := image.Clone()
	mapped, err := readFreeSpace(root, marked)
	if err != nil {
		return err
	}
	// This comes second, since reading the map is what makes the kernel notice damage in it.
	state, err := Examine(t, root, device)
	if err != nil {
		return err
	}
	if state.HasErrors {
		return ErrRecorded
	}
	counted, err := t.countFree(root, state.Geometry, image.File)
	if err != nil {
		return err
	}
	if mapped > counted {
		return fmt.Errorf("the map of %s has %d bytes free, and its counters only %d", t.Name(), mapped, counted)
	}
	*image.Map = *marked
	return nil
}

// readFreeSpace returns the sum of what it marked.
func readFreeSpace(root *os.File, into *blocks.Map) (free int64, err error) {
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
			return 0, fmt.Errorf("read the map of free space: %w", err)
		}
		for _, record := range request.records[:request.found] {
			if record.flags&specialOwner != 0 && record.owner == ownerFree {
				into.Mark(int64(record.start), int64(record.length), blocks.Unused)
				free += int64(record.length)
			}
			request.from = record
		}
		if request.found == 0 || request.from.flags&lastRecord != 0 {
			return free, nil
		}
	}
}
