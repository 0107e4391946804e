package volume

import (
	"context"
	"errors"
	"log/slog"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
)

// defaultSize is what a request with no required size gets.
const defaultSize = size.GiB

// Request describes a volume to create.
type Request struct {
	Name  string
	Claim string
	Pool  string
	// Filesystem is nil for a block volume.
	Filesystem fs.Type
	Size       size.Range
}

func (r Request) content() string {
	if r.Filesystem == nil {
		return backend.Block
	}
	return r.Filesystem.Name()
}

// Sizes returns the least and the most that a new volume of this kind can have.
func (r Request) Sizes() (least, most int64) {
	if r.Filesystem == nil {
		return 1, size.Max
	}
	return r.Filesystem.Sizes()
}

func (r Request) deviceSize(granule int64) (int64, error) {
	least, most := r.Sizes()
	if r.Size.Required == 0 {
		preferred := defaultSize
		if r.Size.Limit > 0 {
			preferred = min(preferred, size.RoundDown(r.Size.Limit, granule))
		}
		least = max(least, preferred)
	}
	bytes, err := r.Size.Fit(least, granule)
	if err == nil && bytes > most {
		return 0, errs.OutOfRange.Errorf("a new %s volume can have at most %s: ask for less, or use xfs", r.content(), size.Format(most))
	}
	return bytes, err
}

// Create makes a volume, or returns the one of that name if it suits the request.
// This is the only place that formats, and the volume is invisible until that is durable.
func (m *Manager) Create(ctx context.Context, request Request) (info Info, err error) {
	key := KeyOf(request.Name)
	err = m.exclusively(key, func() error {
		if err := request.Size.Validate(); err != nil {
			return err
		}
		v, err := m.findOrCreate(ctx, key, request)
		if err != nil {
			return err
		}
		info = v.Info
		return v.checkSuits(request)
	})
	return info, err
}

// Holds reports whether the node has, or is making, the volume with that name.
func (m *Manager) Holds(name string) bool {
	// In this order, a creation that ends between the two looks is still seen.
	if _, busy := m.busy.Load(KeyOf(name)); busy {
		return true
	}
	return m.poolWith(KeyOf(name)) != nil
}

// poolWith looks in every pool, so that a repeated name never makes a second volume.
func (m *Manager) poolWith(key backend.Key) *pool.Pool {
	for _, p := range m.pools.Available() {
		if p.Has(key) {
			return p
		}
	}
	return nil
}

func (v *volume) checkSuits(request Request) error {
	if v.Problem == nil && (v.Pool != request.Pool || v.Content != request.content() || !request.Size.Holds(v.Size)) {
		return errs.Conflict.Errorf("it exists as %s of %s in pool %q, and the request is for %s of %s in pool %q: use another name, or expand it",
			v.Content, size.Format(v.Size), v.Pool, request.content(), request.Size, request.Pool)
	}
	return v.Problem
}

func (m *Manager) findOrCreate(ctx context.Context, key backend.Key, request Request) (*volume, error) {
	p, err := m.pools.Named(request.Pool)
	if holder := m.poolWith(key); holder != nil {
		p = holder
	} else if err != nil {
		return nil, err
	}
	stored, err := p.Lookup(key)
	switch {
	case err == nil:
		return m.describe(p, stored), nil
	case !errors.Is(err, errs.NotFound):
		return nil, err
	case p.Spec.Name != request.Pool:
		return nil, errs.Busy.Errorf("pool %q has yet to clear away a volume of that name: try again shortly", p.Spec.Name)
	}
	return m.create(ctx, p, key, request)
}

func (m *Manager) create(ctx context.Context, p *pool.Pool, key backend.Key, request Request) (_ *volume, err error) {
	stored := backend.Volume{Key: key}
	stored.Record = backend.Record{Format: backend.FormatVersion, Content: request.content(), Name: request.Name, Claim: request.Claim}
	if stored.Size, err = request.deviceSize(p.Granule()); err != nil {
		return nil, err
	}
	var draft backend.Draft
	err = p.Take(ctx, stored.Size, pool.ForNewVolume, func() (err error) {
		draft, err = p.Allocate(ctx, stored)
		return err
	})
	if err != nil {
		least, _ := request.Sizes()
		return nil, explainShortage(err, p, stored.Size, 0, least)
	}
	if err := finish(context.WithoutCancel(ctx), draft, request.Filesystem, stored.Size); err != nil {
		return nil, errors.Join(err, draft.Abandon(ctx))
	}
	v := m.describe(p, stored)
	slog.InfoContext(ctx, "created volume", "volume", v.ID.String(), "name", v.Name, "pool", v.Pool, "content", v.Content, "bytes", v.Size)
	return v, nil
}

func finish(ctx context.Context, draft backend.Draft, filesystem fs.Type, bytes int64) error {
	if filesystem != nil {
		if err := filesystem.Make(ctx, fs.Blank{Path: draft.Path(), Size: bytes, Zeroed: draft.Zeroed()}); err != nil {
			return err
		}
	}
	return draft.Commit(ctx)
}

// explainShortage says what size would fit, for a volume that has present bytes and must have least.
func explainShortage(err error, p *pool.Pool, want, present, least int64) error {
	var short *pool.ShortError
	if !errors.As(err, &short) {
		return err
	}
	advice := "the largest size that fits is " + size.Format(present+short.Room) + "; ask for that, or add space to the pool"
	if present+short.Room < least {
		advice = "the largest size that fits is " + size.Format(present) + ", as the pool is full; add space to it"
	}
	if short.Why != "" {
		advice += " (" + short.Why + ")"
	}
	return errs.NoSpace.Errorf("%s does not fit in pool %q: %s", size.Format(want), p.Spec.Name, advice)
}
