// Package backendtest holds the contract that every backend meets.
package backendtest

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// PoolSize is the space that the pool under test must have.
const PoolSize = 64 * size.MiB

const small = 8 * size.MiB

// Opener opens the same, initially empty, pool each time it is called.
type Opener func() (backend.Backend, error)

type suite struct {
	backend.Backend
	open Opener
	keys int
}

// Run checks the contract. Each case leaves the pool empty for the next.
func Run(t *testing.T, open Opener) {
	t.Helper()
	first, err := open()
	require.NoError(t, err)
	s := &suite{Backend: first, open: open}
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	for _, c := range []struct {
		name string
		run  func(*testing.T)
	}{
		{"one owner", s.oneOwner},
		{"a draft is invisible", s.draftIsInvisible},
		{"reopening keeps volumes and drops drafts", s.reopening},
		{"growth", s.growth},
		{"no delete while open", s.noDeleteWhileOpen},
		{"no old data", s.noOldData},
		{"reading", s.reading},
		{"capturing", s.capturing},
		{"concurrent volumes", s.concurrent},
	} {
		t.Run(c.name, func(t *testing.T) {
			c.run(t)
			s.empty(t)
		})
	}
}

func (s *suite) plan(bytes int64) backend.Volume {
	s.keys++
	return backend.Volume{Key: backend.Key(fmt.Sprintf("%032x", s.keys)), Size: bytes, Record: backend.Record{
		Format: backend.VolumeFormat, Content: backend.Block, Name: "--name, $(x) `y`; \"ü\" #50%~+\n", Claim: "shop/data-0",
	}}
}

func (s *suite) commit(t *testing.T, volume backend.Volume) error {
	draft, err := s.Allocate(t.Context(), volume)
	if err != nil {
		return err
	}
	return draft.Commit(t.Context())
}

func (s *suite) attachNew(t *testing.T, bytes int64) (backend.Volume, sys.Device) {
	volume := s.plan(bytes)
	require.NoError(t, s.commit(t, volume))
	device, err := s.Attach(t.Context(), volume.Key)
	require.NoError(t, err)
	return volume, device
}

func (s *suite) free(t *testing.T) int64 {
	space, err := s.Space()
	require.NoError(t, err)
	require.Equal(t, PoolSize, space.Total)
	return space.Free
}

func (s *suite) empty(t *testing.T) {
	volumes, err := s.List()
	require.NoError(t, err)
	for _, volume := range append(volumes, volumes...) {
		require.NoError(t, s.Delete(t.Context(), volume.Key))
		_, err := s.Lookup(volume.Key)
		require.ErrorIs(t, err, errs.NotFound)
	}
	require.Eventually(t, func() bool { return s.free(t) == PoolSize }, time.Minute, 5*time.Millisecond)
	require.NoError(t, s.Refresh(t.Context()))
	require.Equal(t, PoolSize, s.free(t), "memory and disk disagree")
}

func write(t *testing.T, path string, data []byte) {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = file.Write(data)
	require.NoError(t, errors.Join(err, file.Sync(), file.Close()))
}

func requireContent(t *testing.T, device sys.Device, start []byte, length int64) {
	data, err := os.ReadFile(device.Path)
	require.NoError(t, err)
	require.EqualValues(t, length, len(data))
	require.True(t, bytes.Equal(data, append(bytes.Clone(start), make([]byte, len(data)-len(start))...)), "the content is wrong")
}

var pattern = bytes.Repeat([]byte("headroom"), 4096)

func (s *suite) oneOwner(t *testing.T) {
	_, err := s.open()
	require.ErrorIs(t, err, errs.InUse)
	require.Regexp(t, `^[0-9a-zA-Z]{32}$`, s.ID())
}

func (s *suite) draftIsInvisible(t *testing.T) {
	volume := s.plan(small)
	draft, err := s.Allocate(t.Context(), volume)
	require.NoError(t, err)
	_, err = s.Lookup(volume.Key)
	require.ErrorIs(t, err, errs.NotFound)
	listed, err := s.List()
	require.NoError(t, err)
	require.Empty(t, listed)
	require.Equal(t, PoolSize-small, s.free(t))
	require.NoError(t, draft.Abandon(t.Context()))
}

func (s *suite) reopening(t *testing.T) {
	volume, device := s.attachNew(t, small)
	write(t, device.Path, pattern)
	_, err := s.Allocate(t.Context(), s.plan(small))
	require.NoError(t, err)
	for _, volume.Claim = range []string{"shop/next", "shop/next", "other/data-0"} {
		require.NoError(t, s.SetClaim(t.Context(), volume.Key, volume.Claim))
		found, err := s.Lookup(volume.Key)
		require.NoError(t, err)
		require.Equal(t, volume.Record, found.Record)
	}

	id := s.ID()
	require.NoError(t, s.Close())
	s.Backend, err = s.open()
	require.NoError(t, err)
	require.Equal(t, id, s.ID())
	listed, err := s.List()
	require.NoError(t, err)
	require.Len(t, listed, 1)
	volume.SectorSize = listed[0].SectorSize
	require.Equal(t, volume, listed[0])
	require.Equal(t, PoolSize-small, s.free(t))
	again, err := s.Attach(t.Context(), volume.Key)
	require.NoError(t, err)
	require.Equal(t, device, again, "a volume has one device")
	requireContent(t, device, pattern, small)
}

func (s *suite) growth(t *testing.T) {
	volume, device := s.attachNew(t, small)
	write(t, device.Path, pattern)
	for _, want := range []int64{2 * small, 2 * small, small} {
		require.NoError(t, s.Grow(t.Context(), volume.Key, want))
		requireContent(t, device, pattern, 2*small)
		require.Equal(t, PoolSize-2*small, s.free(t))
	}
	require.NoError(t, s.Detach(t.Context(), volume.Key))
	require.NoError(t, s.Grow(t.Context(), volume.Key, 3*small))
	found, err := s.Lookup(volume.Key)
	require.NoError(t, err)
	require.Equal(t, 3*small, found.Size)
	device, err = s.Attach(t.Context(), volume.Key)
	require.NoError(t, err)
	requireContent(t, device, pattern, 3*small)
	require.ErrorIs(t, s.Grow(t.Context(), s.plan(0).Key, small), errs.NotFound)
}

func (s *suite) noDeleteWhileOpen(t *testing.T) {
	volume, device := s.attachNew(t, small)
	write(t, device.Path, pattern)
	held, err := os.Open(device.Path)
	require.NoError(t, err)
	require.ErrorIs(t, s.Delete(t.Context(), volume.Key), errs.InUse)
	require.NoError(t, held.Close())

	// A detach that the kernel had only deferred would have happened by now.
	attached, err := s.Attached(volume.Key)
	require.NoError(t, err)
	require.Equal(t, device, attached)
	requireContent(t, device, pattern, small)
}

func (s *suite) noOldData(t *testing.T) {
	_, device := s.attachNew(t, PoolSize)
	write(t, device.Path, bytes.Repeat(pattern, int(PoolSize/2)/len(pattern)))
	s.empty(t)
	// A small write makes a thin pool hand out a used block.
	_, device = s.attachNew(t, PoolSize)
	write(t, device.Path, pattern[:4096])
	requireContent(t, device, pattern[:4096], PoolSize)
}

func (s *suite) concurrent(t *testing.T) {
	var group errgroup.Group
	for range 3 {
		volume := s.plan(small)
		group.Go(func() error {
			if err := s.commit(t, volume); err != nil {
				return err
			}
			_, err := s.Attach(t.Context(), volume.Key)
			return errors.Join(err, s.Refresh(t.Context()), s.Grow(t.Context(), volume.Key, 2*small))
		})
	}
	require.NoError(t, group.Wait())
	require.Equal(t, PoolSize-6*small, s.free(t))
}
