package rig

import (
	"bytes"
	"errors"
	"io"
	"os"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
)

// Writer is a records.Writer that fails its test on an error.
type Writer struct {
	*records.Writer
	t T
}

// StartWriter starts writing, and returns once a record is acknowledged.
func StartWriter(t T, path string) Writer {
	t.Helper()
	// The pause keeps a long test within the smallest volume, and leaves an emulated processor time for the driver.
	started, err := records.Start(path, 0, map[bool]time.Duration{false: 2, true: 25}[lab.InGuest()]*time.Millisecond)
	require.NoError(t, err)
	w := Writer{started, t}
	t.Cleanup(func() { _, _ = w.End() })
	w.Advance()
	return w
}

// Advance waits until the writer has written a record that it began after this call.
func (w Writer) Advance() {
	w.t.Helper()
	goal := w.Acknowledged() + 2
	Eventually(w.t, "the writer advances", func() bool {
		require.NoError(w.t, w.Err())
		return w.Acknowledged() >= goal
	})
}

// Stop stops a writer that must have met no error, and returns the number of acknowledged records.
func (w Writer) Stop() int64 {
	w.t.Helper()
	count, err := w.End()
	require.NoError(w.t, err)
	return count
}

// WriteRecords writes that many records durably.
func WriteRecords(t T, path string, count int64) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	require.NoError(t, err)
	for number := range count {
		_, err := file.Write(records.Record(number))
		require.NoError(t, err)
	}
	require.NoError(t, errors.Join(file.Sync(), file.Close()))
}

// RequireRecords checks that the disk holds at least that many records, each right.
func RequireRecords(t T, path string, count int64) {
	t.Helper()
	found, err := records.Count(path)
	require.NoError(t, err)
	require.GreaterOrEqual(t, found, count, "records in %s", path)
}

// RequirePrefix checks that the disk holds at least that many records, and after the last right one
// nothing but zeros, apart from one record that may be half written. It returns how many are right.
func RequirePrefix(t T, path string, count int64) int64 {
	t.Helper()
	found := Must(records.Count(path))(t)
	require.GreaterOrEqual(t, found, count, "records in %s", path)
	file := Must(os.Open(path))(t)
	defer file.Close()
	rest := Must(io.ReadAll(io.NewSectionReader(file, (found+1)*records.Size, 16<<20)))(t)
	require.True(t, bytes.Equal(rest, make([]byte, len(rest))), "%s has data after record %d, which is wrong", path, found)
	return found
}
