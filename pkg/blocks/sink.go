package blocks

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// Sink is a file or a device that pieces are written to. Its owner makes them durable.
type Sink struct {
	*os.File
	// zeroing is the fallocate mode that makes zeros, or 0 if they are there already.
	zeroing uint32
}

// NewSink takes over a file. zeroed says that all of it reads as zero.
func NewSink(file *os.File, zeroed bool) (Sink, error) {
	bypassCache(file)
	sink := Sink{File: file}
	info, err := file.Stat()
	switch {
	case err != nil || zeroed:
	case info.Mode().IsRegular():
		sink.zeroing = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	default:
		sink.zeroing = unix.FALLOC_FL_ZERO_RANGE | unix.FALLOC_FL_KEEP_SIZE
	}
	return sink, err
}

// Take writes a piece.
func (s Sink) Take(piece Piece) (err error) {
	if piece.Bytes != nil {
		_, err = s.WriteAt(piece.Bytes, piece.Start)
	} else if s.zeroing != 0 {
		err = unix.Fallocate(int(s.Fd()), s.zeroing, piece.Start, piece.Length)
	}
	if errors.Is(err, unix.ENOSPC) {
		return errs.NoSpace.Errorf("the pool filled up during the copy (%w): add space to it", err)
	}
	return err
}
