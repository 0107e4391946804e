package blocks

import (
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// MarkHoles asks the filesystem under a regular file which of its blocks were never written.
// A block is a hole only if two witnesses agree. The map of extents misses what is still in memory,
// and before Linux 6.8 xfs can seek past the neighbours of a shared block that was written to.
func (i Image) MarkHoles() error {
	i.Mark(0, i.Size(), Hole)
	return errors.Join(i.markSoughtData(), i.markWrittenExtents())
}

func (i Image) markSoughtData() error {
	for end := int64(0); ; {
		start, err := i.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err == nil {
			end, err = i.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return err
		}
		i.Mark(start, end-start, Data)
	}
}

const (
	getExtents = 0xc020660b // FS_IOC_FIEMAP

	lastExtent, unwrittenExtent, sharedExtent = 0x1, 0x800, 0x2000
)

// extent is struct fiemap_extent.
type extent struct {
	start, _, length int64
	_                [2]uint64
	flags            uint32
	_                [3]uint32
}

func (i Image) markWrittenExtents() error {
	return eachExtent(i.File, func(e extent) {
		if e.flags&unwrittenExtent == 0 {
			i.Mark(e.start, e.length, Data)
		}
	})
}

// IsShared reports whether a regular file has blocks in common with another.
func IsShared(file *os.File) (shared bool, err error) {
	err = eachExtent(file, func(e extent) { shared = shared || e.flags&sharedExtent != 0 })
	return shared, err
}

func eachExtent(file *os.File, visit func(extent)) error {
	request := new(struct {
		start, length     int64
		_, found, room, _ uint32
		extents           [1024]extent
	})
	request.room = uint32(len(request.extents))
	for {
		request.length = math.MaxInt64 - request.start
		// A filesystem with no such map, such as tmpfs or ZFS, is left with one witness.
		if err := sys.Ioctl(file, getExtents, request); errors.Is(err, unix.EOPNOTSUPP) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read the extents of %s: %w", file.Name(), err)
		}
		var last extent
		for _, last = range request.extents[:request.found] {
			visit(last)
		}
		if request.found == 0 || last.flags&lastExtent != 0 {
			return nil
		}
		request.start = last.start + last.length
	}
}
