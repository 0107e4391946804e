package blocks

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/size"
)

const (
	// LargestPiece is the most bytes that a Piece holds.
	LargestPiece = 4 * size.MiB
	// largestHole keeps the zeroing of one piece short enough to be cancelled.
	largestHole = 64 * size.MiB
	// readers is how many pieces a copy has under way at once. Further copies get fewer, which bounds their memory.
	readers = 8
)

var copies atomic.Int32

// Piece is part of a copy.
type Piece struct {
	Start, Length int64
	// Bytes is nil if they are all zero. It is good until the function that was given the piece returns.
	Bytes []byte
	// Hole says that the zeros were known without reading.
	Hole bool
}

// Image is a file or a device that is open for copying, and does not change meanwhile.
type Image struct {
	*os.File
	*Map
	// Allocated is what it takes on its disk, or 0 if that says nothing of its data. In scattered data, that is far less than a copy must read.
	Allocated int64
}

// Estimate is what a copy will take, in bytes.
type Estimate struct {
	Read int64
	// Written is the most that is not zeros, or 0 if that is not known.
	Written int64
}

// Estimate returns what a copy of the image will take.
func (i Image) Estimate() Estimate {
	read := i.DataBytes()
	return Estimate{Read: read, Written: min(read, i.Allocated)}
}

// NewImage takes over a file, of which that many bytes count.
func NewImage(file *os.File, bytes int64) Image {
	bypassCache(file)
	return Image{File: file, Map: NewMap(bytes)}
}

// bypassCache keeps a copy from pushing the applications' pages out of memory, where the filesystem allows.
func bypassCache(file *os.File) { _, _ = unix.FcntlInt(file.Fd(), unix.F_SETFL, unix.O_DIRECT) }

// WithBuffer lends out memory for one piece, aligned as direct I/O needs.
func WithBuffer(use func([]byte) error) error {
	buffer, err := unix.Mmap(-1, 0, int(LargestPiece), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	// On huge pages, a piece is a few large requests to the disk rather than many small ones.
	_ = unix.Madvise(buffer, unix.MADV_HUGEPAGE)
	return errors.Join(use(buffer), unix.Munmap(buffer))
}

// Each gives every piece to take, several at once and in no order.
func (i Image) Each(ctx context.Context, take func(Piece) error) error {
	group, working := errgroup.WithContext(ctx)
	queue := make(chan Piece)
	defer copies.Add(-1)
	for range max(1, readers/copies.Add(1)) {
		group.Go(func() error {
			return WithBuffer(func(buffer []byte) error {
				for piece := range queue {
					if err := i.fill(&piece, buffer); err != nil {
						return err
					}
					if err := take(piece); err != nil {
						return err
					}
				}
				return nil
			})
		})
	}
	group.Go(func() error {
		defer close(queue)
		for piece := range i.pieces() {
			select {
			case queue <- piece:
			case <-working.Done():
				return context.Cause(working)
			}
		}
		return nil
	})
	return group.Wait()
}

func (i Image) fill(piece *Piece, buffer []byte) error {
	if piece.Hole {
		return nil
	}
	buffer = buffer[:piece.Length]
	if _, err := i.ReadAt(buffer, piece.Start); err != nil {
		return fmt.Errorf("%w: check the source's disk and the kernel's log", err)
	}
	if !allZero(buffer) {
		piece.Bytes = buffer
	}
	return nil
}

// allZero compares with itself, one byte on, which is the quickest test.
func allZero(data []byte) bool { return data[0] == 0 && bytes.Equal(data[1:], data[:len(data)-1]) }
