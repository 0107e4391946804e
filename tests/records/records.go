// Package records writes and checks numbered records, whose content follows from their number.
package records

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Size is the size of a record.
const Size = 4096

// Record returns the content of the record with that number.
func Record(number int64) []byte {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(number))
	record := make([]byte, Size)
	_, _ = rand.NewChaCha8(seed).Read(record)
	return record
}

// Count reads a file or device from the disk, past the page cache, and returns how many records at its start are right.
func Count(path string) (int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	if err := unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
		return 0, err
	}
	found := make([]byte, Size)
	for number := int64(0); ; number++ {
		_, err := io.ReadFull(file, found)
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return number, nil
		}
		if err != nil || !bytes.Equal(Record(number), found) {
			return number, err
		}
	}
}

// Writer appends records, with an fsync after each.
type Writer struct {
	acknowledged atomic.Int64
	longest      atomic.Int64
	stopping     atomic.Bool
	ended        chan struct{}
	err          error
}

// Start writes from the given record on, with a pause between records.
func Start(path string, first int64, pause time.Duration) (*Writer, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return nil, err
	}
	w := &Writer{ended: make(chan struct{})}
	w.acknowledged.Store(first)
	go func() {
		defer close(w.ended)
		w.err = errors.Join(w.write(file, pause), file.Close())
	}()
	return w, nil
}

func (w *Writer) write(file *os.File, pause time.Duration) error {
	for ; !w.stopping.Load(); time.Sleep(pause) {
		number := w.acknowledged.Load()
		record, start := Record(number), time.Now()
		if _, err := file.WriteAt(record, number*Size); err != nil {
			return err
		}
		if err := file.Sync(); err != nil {
			return err
		}
		w.longest.Store(max(w.longest.Load(), int64(time.Since(start))))
		w.acknowledged.Add(1)
	}
	return nil
}

// Acknowledged returns how many records fsync has acknowledged.
func (w *Writer) Acknowledged() int64 { return w.acknowledged.Load() }

// Longest returns the longest that a record took since the last call.
func (w *Writer) Longest() time.Duration { return time.Duration(w.longest.Swap(0)) }

// Err returns the error that has ended the writer, if one has.
func (w *Writer) Err() error {
	select {
	case <-w.ended:
		return w.err
	default:
		return nil
	}
}

// End stops the writer, and returns the number of acknowledged records and its error.
func (w *Writer) End() (int64, error) {
	w.stopping.Store(true)
	<-w.ended
	return w.Acknowledged(), w.err
}

// State is what the workload program reports of one volume.
type State struct {
	// Size is what statfs or the device shows. Available is known only for a filesystem.
	Size, Available int64
	// Found is the records that were there at the start, and Readable those that are right now.
	Found, Acknowledged, Readable int64
}
