package volume

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/metrics"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// Reach is how much of a growth one call does.
type Reach int

// The choices of Reach.
const (
	DeviceAndFilesystem Reach = iota
	DeviceOnly
)

// Growth is the outcome of Grow.
type Growth struct {
	// Size is the device's.
	Size int64
	// Pending says why the filesystem does not fill the device yet. It is nil only if that was read back.
	Pending error
}

var errLeftToNode = errors.New("the filesystem is left to the second phase")

// Grow brings a volume to at least the required size. It never shrinks one.
func (m *Manager) Grow(ctx context.Context, id ID, want size.Range, reach Reach) (growth Growth, err error) {
	if err := want.Validate(); err != nil {
		return Growth{}, err
	}
	err = m.change(id, func(v *volume) error {
		bytes := v.Size
		if want.Required > v.Size {
			if bytes, err = want.Fit(0, v.pool.Granule()); err != nil {
				return err
			}
		}
		use, err := m.useOf(id)
		if err != nil {
			return err
		}
		if !v.IsBlock() && use.staging == nil {
			defer v.release(ctx)
		}
		growth, err = v.grow(ctx, use, bytes, reach)
		return err
	})
	return growth, err
}

// grow is the one way to grow: the device to at least bytes, then the filesystem
// to the device. Once it has the space, it outlives a cancelled call.
func (v *volume) grow(ctx context.Context, use *use, bytes int64, reach Reach) (growth Growth, err error) {
	start, before := time.Now(), v.Size
	if !v.IsBlock() {
		if use.device, err = v.pool.Attach(ctx, v.Key); err != nil {
			return Growth{}, err
		}
		if err := v.checkCanReach(use.device, bytes); err != nil {
			return Growth{}, err
		}
	}
	err = v.pool.Take(ctx, bytes-before, pool.ForGrowth, func() error { return v.pool.Grow(ctx, v.Key, bytes) })
	if err != nil {
		return Growth{}, explainShortage(err, v.pool, bytes, before, before+1)
	}
	growth.Size = bytes
	switch {
	case v.IsBlock():
		err = use.growView(bytes)
	case reach == DeviceOnly:
		growth.Pending = errLeftToNode
	default:
		err = v.fill(ctx, use)
		if errors.Is(err, fs.ErrFrozen) {
			go v.manager.growAfterThaw(v.ID)
		}
		if errors.Is(err, errs.Precondition) || errors.Is(err, errs.Damaged) {
			slog.WarnContext(ctx, "the filesystem cannot grow now", "volume", v.ID.String(), "reason", err)
			growth.Pending, err = err, nil
		}
	}
	if err == nil && bytes > before {
		metrics.Growths.WithLabelValues(v.Pool).Observe(time.Since(start).Seconds())
		slog.InfoContext(ctx, "grew volume", "volume", v.ID.String(), "claim", v.Claim, "from", before, "to", bytes,
			"complete", growth.Pending == nil, "duration", time.Since(start))
	}
	return growth, err
}

// checkCanReach refuses, before anything changes, a size that the filesystem could not use.
func (v *volume) checkCanReach(device sys.Device, bytes int64) error {
	if bytes <= v.Size {
		return nil
	}
	geometry, err := fs.Inspect(v.filesystem, device)
	if err == nil && bytes > geometry.MaxBytes {
		return errs.OutOfRange.Errorf("this %s can grow to at most %s: ask for that, or copy the data to a new, larger volume",
			v.Content, size.Format(geometry.MaxBytes))
	}
	return err
}

// fill grows the filesystem to its device: through the staging mount, never a
// pod's, which may be read-only; or else through a mount that no one sees.
func (v *volume) fill(ctx context.Context, use *use) error {
	if root, err := v.stagedRoot(use); err != nil {
		return err
	} else if root != nil {
		return v.fillUnlessFrozen(root, use.device)
	}
	mount, err := v.mountFilesystem(ctx, use.device, nil)
	if err != nil {
		return err
	}
	defer mount.Close()
	root, err := mount.Root()
	if err != nil {
		return err
	}
	return v.fillUnlessFrozen(root, use.device)
}

// release detaches a volume that nothing has mounted. If that fails, the next unstage or delete does it.
func (v *volume) release(ctx context.Context) {
	if err := v.pool.Detach(ctx, v.Key); err != nil {
		slog.WarnContext(ctx, "the volume stays attached", "volume", v.ID.String(), "reason", err)
	}
}
