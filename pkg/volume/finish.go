package volume

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
)

// settle leaves a temporary capture's filesystem clean, so that it can say which blocks are free. One that does not mount is read whole.
func (v *volume) settle(path string) error {
	if v.IsBlock() {
		return nil
	}
	if err := fs.Settle(v.filesystem, path); !errors.Is(err, errs.Damaged) {
		return err
	}
	return nil
}

// finishSnapshotDraft readies a draft that holds the volume's bytes for its commit.
func (v *volume) finishSnapshotDraft(ctx context.Context, key backend.Key, draft backend.Draft) error {
	if v.IsBlock() {
		return nil
	}
	if err := fs.Settle(v.filesystem, draft.Path()); err != nil {
		return acceptIfInherited(ctx, err, draft, v.source.sound)
	}
	return v.dropUnused(ctx, key, draft)
}

// dropUnused takes out of a reflink what its filesystem has free, which would otherwise be rewritten with the rest.
func (v *volume) dropUnused(ctx context.Context, key backend.Key, draft backend.Draft) error {
	if info, err := os.Stat(draft.Path()); err != nil || !info.Mode().IsRegular() || draft.Zeroed() {
		return err
	}
	file, err := os.OpenFile(draft.Path(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	sink, err := blocks.NewSink(file, false)
	if err != nil {
		return err
	}
	return v.pool.Read(ctx, key, func(image blocks.Image) error {
		v.markUnusedAtRest(ctx, image)
		for start, length := range image.Unused() {
			if err := sink.Take(blocks.Piece{Start: start, Length: length}); err != nil {
				return err
			}
		}
		return nil
	})
}

// acceptIfInherited takes the failure to mount a draft. It passes only if the damage can have come from the source alone.
func acceptIfInherited(ctx context.Context, failure error, draft backend.Draft, sourceIsSound bool) error {
	if !errors.Is(failure, errs.Damaged) {
		return failure
	}
	refuse := func(reason string, cause error) error {
		return errs.Precondition.Errorf("the copy was discarded, because %s (%w): check the pool's disk and the kernel's log", reason, cause)
	}
	switch {
	case errors.Is(failure, fs.ErrRecorded):
	case errors.Is(failure, unix.EIO):
		return refuse("mounting it met an I/O error", failure)
	case sourceIsSound:
		return refuse("it does not mount and its source does", failure)
	}
	// The kernel reports some I/O errors as a bad filesystem.
	if err := readWhole(ctx, draft.Path()); err != nil {
		return refuse("it cannot be read back", err)
	}
	slog.WarnContext(ctx, "the filesystem is damaged, and is copied as it is", "reason", failure)
	return nil
}

func readWhole(ctx context.Context, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	length, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	image := blocks.NewImage(file, length)
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		if err := image.MarkHoles(); err != nil {
			return err
		}
	}
	return image.Each(ctx, func(blocks.Piece) error { return nil })
}
