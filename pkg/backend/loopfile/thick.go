package loopfile

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// An image that came from a thin pool or from a backup may have holes, share its blocks, or be
// copied on write. It then only looks reserved. A failure to mend that never keeps a pod from its data.

// makeThick mends an image before it is attached.
func (p *Pool) makeThick(ctx context.Context, key backend.Key) error {
	err := errors.Join(p.replaceIfShared(ctx, key), p.refill(key))
	if errors.Is(err, errUnsynced) {
		return err
	}
	if err != nil && !errors.Is(err, errs.NotFound) {
		slog.WarnContext(ctx, "a thick volume's space is not all reserved: free as much as its size, and restart its pods", "key", key, "error", err)
	}
	return nil
}

var errUnsynced = errors.New("a power cut could bring back the volume's old image")

// replaceIfShared copies an image that no device has into a file of its own.
func (p *Pool) replaceIfShared(ctx context.Context, key backend.Key) error {
	if known, _ := p.known(key); !p.host.sharesBlocks() || known.Role != "" {
		return nil
	}
	if device, err := p.Attached(key); err != nil || device.Exists() {
		return err
	}
	if err := p.endReplacement(key); err != nil {
		return err
	}
	return p.withFile(imagePath(key), os.O_RDWR, func(file *os.File) error {
		copies, copiesErr := p.host.copiesOnWrite(file)
		shared, err := blocks.IsShared(file)
		if err := errors.Join(copiesErr, err); err != nil || !copies && !shared {
			return err
		}
		if err := refuseForeignDevice(file); err != nil {
			return err
		}
		slog.InfoContext(ctx, "giving a thick volume blocks of its own", "key", key)
		return errors.Join(p.replaceImage(ctx, key, file), p.endReplacement(key))
	})
}

func (p *Pool) replaceImage(ctx context.Context, key backend.Key, old *os.File) error {
	image, err := imageOf(old)
	if err != nil {
		return err
	}
	if err := p.accounts.checkSpare(image.Size()); err != nil {
		return err
	}
	dir := volumeDir(key) + replacementSuffix
	file, err := p.createImage(dir)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := p.extend(file, 0, image.Size()); err != nil {
		return err
	}
	sink, err := blocks.NewSink(file, true)
	if err != nil {
		return err
	}
	if err := sys.Step("copy image", func() error { return image.Each(ctx, sink.Take) }); err != nil {
		return err
	}
	if err := sys.Step("sync image", file.Sync); err != nil {
		return err
	}
	return sys.Rename(p.root, path.Join(dir, imageFile), imagePath(key))
}

// endReplacement makes durable whichever image the volume has now, and only then removes the directory that tells of a replacement.
func (p *Pool) endReplacement(key backend.Key) error {
	dir := volumeDir(key) + replacementSuffix
	if _, err := p.root.Lstat(dir); err != nil {
		return sys.IgnoreMissing(err)
	}
	if err := sys.IgnoreMissing(sys.Sync(p.root, volumeDir(key))); err != nil {
		return errors.Join(errUnsynced, err)
	}
	return p.discard(dir)
}
