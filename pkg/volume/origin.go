package volume

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"math"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
)

// Shape is what must be known of a volume or a snapshot to make room for its copy.
type Shape struct {
	Content    string `json:"content"`
	Size       int64  `json:"size"`
	Granule    int64  `json:"granule"`
	SectorSize int64  `json:"sectorSize,omitempty"`
}

// Least returns the smallest request that rounds up to the size, and so may restore it.
func (s Shape) Least() int64 {
	if filesystem, err := fs.Named(s.Content); err == nil {
		if smallest, _ := filesystem.Sizes(); s.Size <= size.RoundUp(smallest, s.Granule) {
			return 1
		}
	}
	return max(1, s.Size-s.Granule+1)
}

// Receiver takes the bytes of a copy.
type Receiver interface {
	// Expect is called first.
	Expect(blocks.Estimate) error
	// Take may be called for several pieces at once.
	Take(blocks.Piece) error
}

// Origin is a volume or a snapshot, on this node or another, that a volume is made from.
type Origin interface {
	Shape() Shape
	// Send gives one point in time of it, whole, or fails.
	Send(ctx context.Context, to Receiver) error
}

// Opener lends out an Origin while use runs.
type Opener func(ctx context.Context, use func(Origin) error) error

// readers counts, for each snapshot, the copies that are reading it, or holds -1 while it is being deleted.
type readers struct {
	mu     sync.Mutex
	counts map[backend.Key]int
}

// enter adds a reader, for a change of 1, or the deleter, for -1. It refuses to mix them.
func (r *readers) enter(key backend.Key, change int) (leave func(), ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.counts[key]*change < 0 {
		return nil, false
	}
	r.counts[key] += change
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.counts[key] -= change; r.counts[key] == 0 {
			delete(r.counts, key)
		}
	}, true
}

// Open returns an Opener of one of this node's volumes or snapshots.
func (m *Manager) Open(id ID) Opener {
	return func(ctx context.Context, use func(Origin) error) error {
		if id.Snapshot {
			leave, ok := m.readers.enter(id.Key, 1)
			if !ok {
				return errs.Busy.Errorf("its source is being deleted")
			}
			defer leave()
		}
		v, err := m.findSource(ctx, id)
		if errors.Is(err, errs.NotFound) && id.Snapshot && m.poolWith(pendingKey(id.Key)) != nil {
			return errs.Busy.Errorf("its source is not ready yet: try again when it is")
		}
		if err != nil {
			return err
		}
		v.source.failures = &m.failedCloneFreezes
		return v.noteFreezeOutcome(ctx, use(v))
	}
}

func (m *Manager) findSource(ctx context.Context, id ID) (*volume, error) {
	v, err := m.findUsable(id)
	if err == nil {
		err = v.learnSectorSize(ctx)
	}
	if err != nil {
		return nil, ofSource(id, err)
	}
	v.source.capturing = v.pool.Capturing()
	if use, err := m.useOf(id); err == nil {
		v.examineSource(use)
	}
	return v, nil
}

// sourceState is what is known of a source beyond its record.
type sourceState struct {
	capturing backend.Capturing
	// staged and sound, which says that its filesystem was mounted and had no errors, are as it was found.
	staged, sound bool
	// frozen says that this copy has held its writes, and failures is where that is remembered if it was in vain.
	frozen   bool
	failures *failedFreezes
}

func (v *volume) examineSource(use *use) {
	v.source.staged = use.staging != nil
	// LVM takes a snapshot only of a filesystem that it can freeze.
	if v.hasFailed(use) {
		v.source.capturing = backend.Copying
	} else if root, _ := v.stagedRoot(use); root != nil {
		defer root.Close()
		state, err := fs.Examine(v.filesystem, root, use.device)
		v.source.sound = err == nil && !state.HasErrors && !state.Usage.ReadOnly
	}
}

// learnSectorSize asks the device of a block volume, whose content may depend on it.
func (v *volume) learnSectorSize(ctx context.Context) error {
	if v.SectorSize > 0 || !v.IsBlock() {
		return nil
	}
	device, err := v.pool.Attached(v.Key)
	if err == nil && !device.Exists() {
		err = v.manager.exclusively(v.Key, func() (err error) {
			device, err = v.pool.Attach(ctx, v.Key)
			return err
		})
	}
	if err == nil {
		v.SectorSize, err = device.IntAttribute("queue/logical_block_size")
	}
	return err
}

// Shape implements Origin.
func (v *volume) Shape() Shape {
	return Shape{Content: v.Content, Size: v.Size, Granule: max(v.Granule, v.pool.Granule()), SectorSize: v.SectorSize}
}

// Send implements Origin.
func (v *volume) Send(ctx context.Context, to Receiver) error {
	return inSlot(ctx, v.manager.slots.sends, func() error {
		if v.ID.Snapshot {
			return v.sendStored(ctx, v.Key, to)
		}
		return v.sendVolume(ctx, to)
	})
}

// sendVolume reads a stopped volume where it is, which takes no space, and one in use through a temporary capture.
func (v *volume) sendVolume(ctx context.Context, to Receiver) error {
	plan := v.planCopy(KeyOf(rand.Text()))
	if v.source.staged {
		// A wait for space must not keep the source locked. A lack of it is dealt with below.
		_ = v.pool.Await(ctx, v.captureSize(plan), pool.ForNewVolume)
	}
	var held backend.Draft
	err := v.whileUnchanged(func(use *use) error {
		live, err := v.isLive(use)
		if err != nil {
			return err
		}
		if !live {
			if err := v.flush(use); err != nil {
				return err
			}
			return v.sendStopped(ctx, use.device, to)
		}
		held, err = v.capture(ctx, use, plan, pool.ForNewVolume, new(job))
		if errors.Is(err, errs.NoSpace) {
			return errs.Precondition.Errorf("its source is in use, and pool %q on node %q has no room for a temporary copy of it: stop the source's pods, or add space",
				v.Pool, v.manager.node)
		}
		return err
	})
	if held != nil {
		if err = v.settle(held.Path()); err == nil {
			err = v.sendStored(ctx, plan.Key, to)
		}
		err = errors.Join(err, held.Abandon(ctx))
	}
	if err != nil {
		go v.clearAway(plan.Key)
	}
	return err
}

// clearAway keeps trying to remove what is left of a temporary capture, as no later call knows its key.
func (v *volume) clearAway(key backend.Key) {
	backoff := wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Cap: time.Minute, Steps: math.MaxInt}
	_ = backoff.DelayFunc().Until(v.manager.jobs.lifetime, true, true, func(ctx context.Context) (bool, error) {
		err := v.pool.Delete(ctx, key)
		return err == nil || errors.Is(err, os.ErrClosed), nil
	})
}

// sendStored sends what the pool stores under key, which has this volume's content and does not change.
func (v *volume) sendStored(ctx context.Context, key backend.Key, to Receiver) error {
	return v.pool.Read(ctx, key, func(image blocks.Image) error {
		v.markUnusedAtRest(ctx, image)
		return send(ctx, image, to)
	})
}

func (v *volume) markUnusedAtRest(ctx context.Context, image blocks.Image) {
	// Asking the filesystem takes a mount, which is longer than reading a little more.
	if !v.IsBlock() && image.DataBytes() > worthMapping {
		v.logUnmapped(ctx, fs.MarkUnusedAtRest(v.filesystem, image))
	}
}

func (v *volume) logUnmapped(ctx context.Context, reason error) {
	if reason != nil {
		slog.InfoContext(ctx, "the filesystem cannot say which blocks are free, so those are copied too", "source", v.ID.String(), "reason", reason)
	}
}

const worthMapping = 128 * size.MiB

func send(ctx context.Context, image blocks.Image, to Receiver) error {
	if err := to.Expect(image.Estimate()); err != nil {
		return err
	}
	return image.Each(ctx, to.Take)
}
