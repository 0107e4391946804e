package rig

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// RecordSize is the size of what a Writer writes at a time.
const RecordSize = 4096

// Record returns the content of the record with that number.
func Record(number int64) []byte {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(number))
	record := make([]byte, RecordSize)
	_, _ = rand.NewChaCha8(seed).Read(record)
	return record
}

// Writer appends numbered records to a file or a device, with an fsync after each.
type Writer struct {
	t            T
	acknowledged atomic.Int64
	longest      atomic.Int64
	stopping     atomic.Bool
	ended        chan struct{}
	err          error
}

// StartWriter starts writing, and returns once a record is acknowledged.
func StartWriter(t T, path string) *Writer {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	require.NoError(t, err)
	w := &Writer{t: t, ended: make(chan struct{})}
	go func() {
		defer close(w.ended)
		w.err = errors.Join(w.write(file), file.Close())
	}()
	t.Cleanup(func() { _, _ = w.End() })
	w.Advance()
	return w
}

func (w *Writer) write(file *os.File) error {
	// The pause keeps a long test within the smallest volume.
	for ; !w.stopping.Load(); time.Sleep(2 * time.Millisecond) {
		record, start := Record(w.acknowledged.Load()), time.Now()
		if _, err := file.Write(record); err != nil {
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

// Advance waits until the writer has written a record that it began after this call.
func (w *Writer) Advance() {
	w.t.Helper()
	goal := w.Acknowledged() + 2
	Eventually(w.t, "the writer advances", func() bool {
		select {
		case <-w.ended:
			require.FailNow(w.t, "the writer ended", "%v", w.err)
		default:
		}
		return w.Acknowledged() >= goal
	})
}

// End stops the writer, and returns the number of acknowledged records and its first error.
func (w *Writer) End() (int64, error) {
	w.stopping.Store(true)
	<-w.ended
	return w.Acknowledged(), w.err
}

// Stop is End for a writer that must have met no error.
func (w *Writer) Stop() int64 {
	w.t.Helper()
	records, err := w.End()
	require.NoError(w.t, err)
	return records
}

// WriteRecords writes that many records durably.
func WriteRecords(t T, path string, records int64) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	require.NoError(t, err)
	for number := range records {
		_, err := file.Write(Record(number))
		require.NoError(t, err)
	}
	require.NoError(t, errors.Join(file.Sync(), file.Close()))
}

// RequireRecords reads that many records from the disk, past the page cache, checks each, and returns their SHA-256.
func RequireRecords(t T, path string, records int64) string {
	t.Helper()
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
	sum, found := sha256.New(), make([]byte, RecordSize)
	for number := range records {
		_, err := io.ReadFull(file, found)
		require.NoError(t, err, "record %d of %d", number, records)
		require.True(t, bytes.Equal(Record(number), found), "record %d of %d is wrong", number, records)
		sum.Write(found)
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}
