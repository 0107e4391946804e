package backendtest

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// requireRead checks that a copy of what is stored under key has that start, and then only zeros.
func (s *suite) requireRead(t *testing.T, key backend.Key, start []byte) {
	const length = small
	got := bytes.Repeat([]byte{0xff}, int(length))
	require.NoError(t, s.Read(t.Context(), key, func(image blocks.Image) error {
		require.Equal(t, length, image.Size())
		if s.ReadsZeros() {
			require.Less(t, image.DataBytes(), length/2, "blocks that were never written are read")
		}
		return image.Each(t.Context(), func(piece blocks.Piece) error {
			part := got[piece.Start:][:piece.Length]
			clear(part)
			copy(part, piece.Bytes)
			return nil
		})
	}))
	require.True(t, bytes.Equal(got, append(bytes.Clone(start), make([]byte, len(got)-len(start))...)), "the content is wrong")
}

func (s *suite) reading(t *testing.T) {
	volume := s.plan(small)
	draft, err := s.Allocate(t.Context(), volume)
	require.NoError(t, err)
	write(t, draft.Path(), pattern)
	s.requireRead(t, volume.Key, pattern)
	require.NoError(t, draft.Commit(t.Context()))
	device, err := s.Attach(t.Context(), volume.Key)
	require.NoError(t, err)
	longer := bytes.Repeat(pattern, 9)
	write(t, device.Path, longer)
	s.requireRead(t, volume.Key, longer)
	require.Error(t, s.Read(t.Context(), s.plan(0).Key, func(blocks.Image) error { return nil }))
}

// A capture keeps its point in time and its length while its source is overwritten and grows, and when the pool is opened again.
func (s *suite) capturing(t *testing.T) {
	source, device := s.attachNew(t, small)
	write(t, device.Path, pattern)
	captured := s.plan(small)
	captured.Format, captured.Role, captured.Source = backend.SnapshotFormat, backend.Snapshot, "source"
	draft, err := s.Capture(t.Context(), source.Key, captured)
	if s.Capturing() == backend.Copying {
		require.Error(t, err, "a pool that cannot capture must not pretend to")
		return
	}
	require.NoError(t, err)
	require.False(t, s.Has(captured.Key))
	write(t, device.Path, bytes.Repeat([]byte{1}, int(small)))
	s.requireRead(t, captured.Key, pattern)
	require.NoError(t, draft.Commit(t.Context()))

	require.NoError(t, s.Grow(t.Context(), source.Key, 3*small))
	later := bytes.Repeat([]byte{2}, int(3*small))
	write(t, device.Path, later)
	requireContent(t, device, later, 3*small)
	require.NoError(t, s.Close())
	s.Backend, err = s.open()
	require.NoError(t, err)
	found, err := s.Lookup(captured.Key)
	require.NoError(t, err)
	require.Equal(t, small, found.Size)

	if err := s.Delete(t.Context(), source.Key); s.Capturing() == backend.Leaning {
		require.ErrorIs(t, err, errs.Busy)
	} else {
		require.NoError(t, err)
	}
	s.requireRead(t, captured.Key, pattern)
	require.NoError(t, s.Delete(t.Context(), captured.Key))
}
