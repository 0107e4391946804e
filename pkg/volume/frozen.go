package volume

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/watchdog"
)

const otherWays = "stop its pods first, or keep it in an LVM pool or in a thin loop pool on xfs or btrfs"

func (v *volume) tooLargeToFreeze() error {
	return errs.Precondition.Errorf("the volume is in use and pool %q has no instant snapshots, so copying it would hold its writes for more than the limit of %s: %s, or raise --freeze-limit",
		v.Pool, v.manager.freezer.Limit, otherWays)
}

func (v *volume) checkFreezable(use *use) error {
	if use.staging == nil {
		return errs.Precondition.Errorf("%s is mounted where the driver cannot freeze it: unmount it, or stage it again", use.device.Path)
	}
	return v.source.failures.check(v.Key)
}

// noteFreezeOutcome passes on the outcome of a whole copy, and remembers it if that held the source's writes in vain.
func (v *volume) noteFreezeOutcome(ctx context.Context, outcome error) error {
	switch {
	case !v.source.frozen:
	case outcome == nil:
		v.source.failures.forget(v.Key)
	case ctx.Err() == nil && !errors.Is(outcome, errs.Unavailable):
		v.source.failures.add(v.Key, outcome)
	}
	return outcome
}

// sendFrozen sends a staged filesystem while its writers are held.
func (v *volume) sendFrozen(ctx context.Context, use *use, to Receiver) error {
	root, err := v.stagedRoot(use)
	if err != nil || root == nil {
		return errors.Join(err, notMountedAt(use.staging.Path))
	}
	defer root.Close()
	v.source.frozen = true
	paced := &paced{Receiver: to, start: time.Now(), limit: v.manager.freezer.Limit}
	err = v.manager.freezer.While(ctx, root, use.device, func(ctx context.Context) error {
		return v.pool.Read(ctx, v.Key, func(image blocks.Image) error {
			if usage, err := fs.Measure(root); err == nil && image.DataBytes() > usage.Bytes.Used+worthMapping {
				v.logUnmapped(ctx, fs.MarkUnusedWhileFrozen(v.filesystem, root, use.device, image))
			}
			return send(ctx, image, paced)
		})
	})
	slog.InfoContext(ctx, "held a volume's writes for a copy", "volume", v.ID.String(), "duration", time.Since(paced.start))
	if errors.Is(err, watchdog.ErrTooLong) {
		v.source.failures.restLongest(v.Key, v.tooLargeToFreeze())
		return v.tooLargeToFreeze()
	}
	return err
}

// paced gives up as soon as it is plain that a copy cannot end within a limit.
type paced struct {
	Receiver
	start, copying time.Time
	limit          time.Duration
	total          int64
	done           atomic.Int64
}

func (p *paced) Expect(estimate blocks.Estimate) error {
	p.total, p.copying = estimate.Read, time.Now()
	return p.Receiver.Expect(estimate)
}

func (p *paced) Take(piece blocks.Piece) error {
	if !piece.Hole {
		done, spent := p.done.Add(piece.Length), time.Since(p.copying)
		if left := spent.Seconds() * float64(p.total-done) / float64(done); spent > p.limit/5 && left > (p.limit-time.Since(p.start)).Seconds() {
			return watchdog.ErrTooLong
		}
	}
	return p.Receiver.Take(piece)
}
