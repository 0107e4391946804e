package backendtest

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// Memory is a backend that keeps the records and sizes of block volumes, and no bytes. It is for simulating many nodes.
type Memory struct {
	id       string
	mu       sync.Mutex
	volumes  map[backend.Key]backend.Volume
	promised int64
}

// NewMemory returns an empty pool of 1 TiB.
func NewMemory(id string) *Memory { return &Memory{id: id, volumes: map[backend.Key]backend.Volume{}} }

// set stores a volume, or removes it if it has no size.
func (m *Memory) set(volume backend.Volume) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.promised += volume.Size - m.volumes[volume.Key].Size
	if m.volumes[volume.Key] = volume; volume.Size == 0 {
		delete(m.volumes, volume.Key)
	}
}

type memoryDraft struct {
	pool   *Memory
	volume backend.Volume
}

func (memoryDraft) Path() string                   { return "" }
func (memoryDraft) Zeroed() bool                   { return true }
func (memoryDraft) Sparse() bool                   { return true }
func (memoryDraft) Abandon(context.Context) error  { return nil }
func (d memoryDraft) Commit(context.Context) error { d.pool.set(d.volume); return nil }

//revive:disable:exported They implement backend.Backend.

func (m *Memory) ID() string                              { return m.id }
func (*Memory) Granule() int64                            { return size.MiB }
func (*Memory) ReadsZeros() bool                          { return true }
func (*Memory) Refresh(context.Context) error             { return nil }
func (*Memory) Capturing() backend.Capturing              { return backend.Copying }
func (*Memory) Attached(backend.Key) (sys.Device, error)  { return sys.Device{}, nil }
func (*Memory) Detach(context.Context, backend.Key) error { return nil }
func (*Memory) Close() error                              { return nil }

func (*Memory) Attach(context.Context, backend.Key) (sys.Device, error) {
	return sys.Device{}, errors.ErrUnsupported
}

func (*Memory) Capture(context.Context, backend.Key, backend.Volume) (backend.Draft, error) {
	return nil, errors.ErrUnsupported
}

func (*Memory) Read(context.Context, backend.Key, func(blocks.Image) error) error {
	return errors.ErrUnsupported
}

func (m *Memory) Space() (backend.Space, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return backend.Space{Total: size.TiB, Free: size.TiB - m.promised, Promised: m.promised, Used: m.promised}, nil
}

func (m *Memory) List() ([]backend.Volume, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.volumes)), nil
}

func (m *Memory) Has(key backend.Key) bool {
	_, err := m.Lookup(key)
	return err == nil
}

func (m *Memory) Lookup(key backend.Key) (backend.Volume, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if volume, ok := m.volumes[key]; ok {
		return volume, nil
	}
	return backend.Volume{}, backend.Missing(key)
}

func (m *Memory) Allocate(_ context.Context, volume backend.Volume) (backend.Draft, error) {
	return memoryDraft{m, volume}, nil
}

func (m *Memory) Grow(_ context.Context, key backend.Key, bytes int64) error {
	volume, err := m.Lookup(key)
	if err == nil {
		volume.Size = max(volume.Size, bytes)
		m.set(volume)
	}
	return err
}

func (m *Memory) SetClaim(_ context.Context, key backend.Key, claim string) error {
	volume, err := m.Lookup(key)
	if err == nil {
		volume.Claim = claim
		m.set(volume)
	}
	return err
}

func (m *Memory) Delete(_ context.Context, key backend.Key) error {
	m.set(backend.Volume{Key: key})
	return nil
}
