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
	// AnyFilesystem says that Filesystem is only the default, so a source's own will do.
	AnyFilesystem bool
	Size          size.Range
	// Source, if set, is the volume or snapshot to copy. Elsewhere, if set, reaches it on another node.
	Source    *ID
	Elsewhere Opener
	// Unwanted ends the copy from Source, unless the volume is finished.
	Unwanted bool
}

func (r Request) source() string {
	if r.Source == nil {
		return ""
	}
	return r.Source.String()
}

// plan describes the volume, without its size.
func (r Request) plan() backend.Volume {
	return backend.Volume{Key: KeyOf(r.Name), Record: backend.Record{
		Format: backend.VolumeFormat, Content: r.content(), Name: r.Name, Claim: r.Claim, Source: r.source(),
	}}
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
	if err := request.Size.Validate(); err != nil {
		return Info{}, err
	}
	key := KeyOf(request.Name)
	if request.Source != nil {
		return m.createCopy(ctx, key, request)
	}
	err = m.exclusively(key, func() (err error) {
		info, err = m.findOrMake(key, request, func(p *pool.Pool) (backend.Volume, error) { return format(ctx, p, request) })
		return err
	})
	if err != nil {
		return Info{}, err
	}
	return info, info.checkSuits(request)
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

func (i Info) checkSuits(request Request) error {
	if i.Problem != nil {
		return i.Problem
	}
	inherited := request.Source != nil && request.AnyFilesystem && !i.IsBlock()
	if i.Pool != request.Pool || i.Content != request.content() && !inherited || !request.Size.Holds(i.Size) {
		return errs.Conflict.Errorf("it exists as %s of %s in pool %q, and the request is for %s of %s in pool %q: use another name, or expand it",
			i.Content, size.Format(i.Size), i.Pool, request.content(), request.Size, request.Pool)
	}
	return checkSource(i.Source, request.source())
}

func (m *Manager) findOrMake(key backend.Key, request Request, makeIn func(*pool.Pool) (backend.Volume, error)) (Info, error) {
	p, err := m.pools.Named(request.Pool)
	if holder := m.poolWith(key); holder != nil {
		p = holder
	} else if err != nil {
		return Info{}, err
	}
	stored, err := p.Lookup(key)
	switch {
	case err == nil:
		return m.describe(p, stored).Info, nil
	case !errors.Is(err, errs.NotFound):
		return Info{}, err
	case p.Spec.Name != request.Pool:
		return Info{}, errs.Busy.Errorf("pool %q has yet to clear away a volume of that name: try again shortly", p.Spec.Name)
	}
	if err := m.CheckFilesystem(request.Filesystem); err != nil {
		return Info{}, errs.NoSpace.Errorf("%w", err)
	}
	if stored, err = makeIn(p); err != nil {
		return Info{}, err
	}
	v := m.describe(p, stored)
	slog.Info("created volume", "volume", v.ID.String(), "name", v.Name, "pool", v.Pool, "content", v.Content, "bytes", v.Size, "source", v.Source)
	return v.Info, nil
}

func format(ctx context.Context, p *pool.Pool, request Request) (plan backend.Volume, err error) {
	plan = request.plan()
	if plan.Size, err = request.deviceSize(p.Granule()); err != nil {
		return plan, err
	}
	draft, err := allocate(ctx, p, plan, pool.ForNewVolume)
	if err != nil {
		least, _ := request.Sizes()
		return plan, explainShortage(err, p, plan.Size, 0, least)
	}
	ctx = context.WithoutCancel(ctx)
	return plan, commit(ctx, draft, func() error {
		if request.Filesystem == nil {
			return nil
		}
		return request.Filesystem.Make(ctx, fs.Blank{Path: draft.Path(), Size: plan.Size, Zeroed: draft.Zeroed()})
	})
}

// commit makes a draft visible once finish has worked, and otherwise frees it.
func commit(ctx context.Context, draft backend.Draft, finish func() error) error {
	err := finish()
	if err == nil {
		err = draft.Commit(ctx)
	}
	if err != nil {
		return errors.Join(err, draft.Abandon(ctx))
	}
	return nil
}

// explainShortage says what size would fit, for a volume that has present bytes and must have least.
func explainShortage(err error, p *pool.Pool, want, present, least int64) error {
	var short *pool.ShortError
	if !errors.As(err, &short) {
		return err
	}
	advice := "the largest size that fits is " + size.Format(present+short.Room) + "; ask for that, or add space to the pool"
	if present+short.Room < least {
		advice = "the largest size that fits is " + size.Format(present+short.Room) + ", as the pool is full; add space to it"
	}
	if short.Why != "" {
		advice += " (" + short.Why + ")"
	}
	return errs.NoSpace.Errorf("%s does not fit in pool %q: %s", size.Format(want), p.Spec.Name, advice)
}
