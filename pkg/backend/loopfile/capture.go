package loopfile

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// A reflink shares blocks with its source, whose next write to each needs new space, while both
// files look fully allocated. So only what has been rewritten of a shared image counts as allocated.

// Capturing implements backend.Backend.
func (p *Pool) Capturing() backend.Capturing { return p.traits.Load().capturing }

// Capture implements backend.Backend. The filesystem holds the source's writes for the length of the reflink.
func (p *Pool) Capture(ctx context.Context, from backend.Key, to backend.Volume) (backend.Draft, error) {
	if p.Capturing() == backend.Copying {
		return nil, errors.ErrUnsupported
	}
	source, err := p.openImage(from, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	return p.newDraft(ctx, to, func(d *draft) error {
		d.shared = true
		p.shared.Store(to.Key, new(atomic.Int64))
		return sys.Step("reflink image", func() error {
			// btrfs shares blocks only between files that are alike in this.
			copies, err := p.host.copiesOnWrite(source)
			if err := errors.Join(err, p.host.setCopyOnWrite(d.image, copies), p.host.copySingleBlocks(source), p.host.copySingleBlocks(d.image)); err != nil {
				return err
			}
			if err := unix.IoctlFileClone(int(d.image.Fd()), int(source.Fd())); err != nil {
				return err
			}
			return d.image.Truncate(to.Size)
		})
	})
}

// Read implements backend.Backend.
func (p *Pool) Read(_ context.Context, key backend.Key, use func(blocks.Image) error) error {
	known, finished := p.known(key)
	if !finished {
		return p.withImage(path.Join(volumeDir(key)+draftSuffix, imageFile), os.O_RDONLY, use)
	}
	// A volume that has a device is its caller's to hold still, and a snapshot may be rewritten with its own bytes.
	if device, err := p.Attached(key); err != nil || device.Exists() || known.Role != "" {
		return p.withImage(imagePath(key), os.O_RDONLY, use)
	}
	before, err := p.root.Stat(imagePath(key))
	if err != nil {
		return err
	}
	if err := p.withImage(imagePath(key), os.O_RDONLY, use); err != nil {
		return err
	}
	after, err := p.root.Stat(imagePath(key))
	if err == nil && !after.ModTime().Equal(before.ModTime()) {
		return errs.Precondition.Errorf("another program wrote to its image during the copy, which would be torn: stop that program")
	}
	return err
}

func (p *Pool) withImage(name string, mode int, use func(blocks.Image) error) error {
	return p.withFile(name, mode, func(file *os.File) error {
		image, err := imageOf(file)
		if err != nil {
			return err
		}
		return use(image)
	})
}

func imageOf(file *os.File) (blocks.Image, error) {
	info, err := file.Stat()
	if err != nil {
		return blocks.Image{}, err
	}
	image := blocks.NewImage(file, info.Size())
	image.Allocated = allocated(info)
	return image, image.MarkHoles()
}

func (p *Pool) checkCopyRoom(bytes int64) error {
	space, err := p.Space()
	if err != nil {
		return err
	}
	return space.CheckCopyRoom(bytes)
}

// unshare writes an image's bytes over themselves. Readers may go on meanwhile, but no writer.
func (p *Pool) unshare(ctx context.Context, key backend.Key, dir string) error {
	rewritten := new(atomic.Int64)
	p.shared.Store(key, rewritten)
	return p.withImage(path.Join(dir, imageFile), os.O_RDWR, func(image blocks.Image) error {
		sink, err := blocks.NewSink(image.File, false)
		if err != nil {
			return err
		}
		write := blocks.Sparse(func(piece blocks.Piece) error {
			err := sink.Take(piece)
			if err == nil {
				rewritten.Add(int64(len(piece.Bytes)))
			}
			return err
		})
		rewrite := func(piece blocks.Piece) error {
			if err := p.checkCopyRoom(int64(len(piece.Bytes))); err != nil {
				return err
			}
			err := write(piece)
			p.account(key)
			return err
		}
		if err := sys.Step("unshare image", func() error { return image.Each(ctx, rewrite) }); err != nil {
			return err
		}
		p.shared.Delete(key)
		defer p.account(key)
		if err := p.fillHoles(image.File, image.Size()); err != nil {
			return err
		}
		return sys.Step("sync image", image.Sync)
	})
}

// unsharingSlots bounds the memory and the I/O of the work in the background.
var unsharingSlots = semaphore.NewWeighted(2)

// unsharing is a snapshot that is being rewritten in the background.
type unsharing struct {
	cancel context.CancelFunc
	ended  chan struct{}
}

// unshareSnapshot starts on a snapshot that still has its mark, unless that is under way. Refresh retries a failure.
func (p *Pool) unshareSnapshot(ctx context.Context, key backend.Key) {
	mark := path.Join(volumeDir(key), sharedFile)
	if _, err := p.root.Stat(mark); err != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	work := unsharing{cancel, make(chan struct{})}
	if _, running := p.unsharing.LoadOrStore(key, work); running {
		cancel()
		return
	}
	p.shared.Store(key, new(atomic.Int64))
	go func() {
		defer close(work.ended)
		defer p.unsharing.Delete(key)
		defer cancel()
		if unsharingSlots.Acquire(ctx, 1) != nil {
			return
		}
		defer unsharingSlots.Release(1)
		err := p.unshare(ctx, key, volumeDir(key))
		if err == nil {
			err = p.removeAll(mark)
		}
		if sys.IgnoreMissing(err) != nil && ctx.Err() == nil {
			slog.Warn("cannot give a snapshot its own blocks yet", "key", key, "error", err)
		}
	}()
}

func (p *Pool) stopUnsharing(key backend.Key) {
	value, _ := p.unsharing.Load(key)
	if work, ok := value.(unsharing); ok {
		work.cancel()
		<-work.ended
	}
}
