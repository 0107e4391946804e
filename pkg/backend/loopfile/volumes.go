package loopfile

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

type volumeRecord struct {
	backend.Record
	SectorSize int64 `json:"sectorSize"`
}

// knownRecord is a record, and the image beside which it was read.
type knownRecord struct {
	volumeRecord
	image fs.FileInfo
}

func (p *Pool) known(key backend.Key) (knownRecord, bool) {
	value, _ := p.records.Load(key)
	known, ok := value.(knownRecord)
	return known, ok
}

// readRecord answers from memory when it can, so that stats never wait for the pool's disk.
func (p *Pool) readRecord(key backend.Key, image fs.FileInfo) (volumeRecord, error) {
	if known, ok := p.known(key); ok && os.SameFile(known.image, image) {
		return known.volumeRecord, nil
	}
	record, err := sys.ReadJSON[volumeRecord](p.root, path.Join(volumeDir(key), recordFile))
	if err == nil && record.Check() == nil && image != nil {
		p.records.Store(key, knownRecord{record, image})
	}
	return record, err
}

// Has implements backend.Backend.
func (p *Pool) Has(key backend.Key) bool {
	_, ok := p.records.Load(key)
	return ok
}

// Lookup implements backend.Backend.
func (p *Pool) Lookup(key backend.Key) (backend.Volume, error) {
	image, imageErr := p.root.Stat(imagePath(key))
	record, recordErr := p.readRecord(key, image)
	volume := backend.Volume{Record: record.Record, Key: key, SectorSize: record.SectorSize}
	if imageErr == nil {
		volume.Size = image.Size()
	} else if !errors.Is(imageErr, os.ErrNotExist) {
		return backend.Volume{}, errs.Unavailable.Errorf("cannot read %s (%w): check its disk", p.config.Dir, imageErr)
	}
	if recordErr != nil || imageErr != nil {
		if _, err := p.root.Stat(volumeDir(key)); errors.Is(err, os.ErrNotExist) {
			p.records.Delete(key)
			return backend.Volume{}, backend.Missing(key)
		} else if err != nil {
			return backend.Volume{}, errs.Unavailable.Errorf("cannot read %s: %w", p.config.Dir, err)
		}
	}
	if recordErr != nil {
		volume.Problem = errs.Damaged.Errorf("its record cannot be read (%w): restore it as docs/format.md describes", recordErr)
	} else if volume.Problem = record.Check(); volume.Problem == nil && imageErr != nil {
		volume.Problem = errs.Damaged.Errorf("%w: put %s back, or delete the volume", backend.ErrBytesMissing, filepath.Join(p.config.Dir, imagePath(key)))
	}
	return volume, nil
}

// List implements backend.Backend.
func (p *Pool) List() ([]backend.Volume, error) {
	keys, err := p.keys("")
	if err != nil {
		return nil, err
	}
	volumes := make([]backend.Volume, 0, len(keys))
	for _, key := range keys {
		if volume, err := p.Lookup(key); err == nil {
			volumes = append(volumes, volume)
		} else if !errors.Is(err, errs.NotFound) {
			return nil, err
		}
	}
	return volumes, nil
}

// SetClaim implements backend.Backend.
func (p *Pool) SetClaim(_ context.Context, key backend.Key, claim string) error {
	image, err := p.root.Stat(imagePath(key))
	if err != nil {
		return err
	}
	record, err := p.readRecord(key, image)
	if err != nil {
		return err
	}
	record.Claim = claim
	if err := sys.WriteJSON(p.root, path.Join(volumeDir(key), recordFile), record, sys.SurvivesPowerCut); err != nil {
		return err
	}
	p.records.Store(key, knownRecord{record, image})
	return nil
}

// extend lengthens an image, and in a thick pool allocates it from the given offset on.
func (p *Pool) extend(image *os.File, from, to int64) error { return p.allocate(image, 0, from, to) }

func (p *Pool) allocate(image *os.File, mode uint32, from, to int64) error {
	err := sys.Step("allocate image", func() error {
		if p.config.Thin {
			return image.Truncate(to)
		}
		return unix.Fallocate(int(image.Fd()), mode, from, to-from)
	})
	switch {
	case errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT):
		return errs.NoSpace.Errorf("%w", err)
	case errors.Is(err, unix.EFBIG):
		return errs.OutOfRange.Errorf("the filesystem under %s cannot hold a file of %s: ask for less, or use an LVM pool", p.config.Dir, size.Format(to))
	}
	return err
}

// fillHoles allocates whatever a thick image lacks. It keeps the length, which a growth may be taking back just now.
func (p *Pool) fillHoles(image *os.File, length int64) error {
	err := p.allocate(image, unix.FALLOC_FL_KEEP_SIZE, 0, length)
	if !errors.Is(err, errs.NoSpace) {
		return err
	}
	// xfs wants free space for all of a range, even for the blocks that it has.
	const step = 4 * size.MiB
	for from := int64(0); from < length; from += step {
		if err := p.allocate(image, unix.FALLOC_FL_KEEP_SIZE, from, min(from+step, length)); err != nil {
			return err
		}
	}
	return nil
}

// Grow implements backend.Backend.
func (p *Pool) Grow(_ context.Context, key backend.Key, want int64) error {
	image, err := p.openImage(key, os.O_RDWR)
	if err != nil {
		return err
	}
	defer image.Close()
	defer p.account(key)
	info, err := image.Stat()
	if err != nil {
		return err
	}
	if present := info.Size(); present < want {
		if err := p.extend(image, present, want); err != nil {
			// No device has seen the new range yet, so a partial allocation can go back.
			_ = image.Truncate(present)
			return err
		}
	}
	// A filesystem must never be longer than its image, even after a power cut.
	if err := sys.Step("sync image", image.Sync); err != nil {
		return err
	}
	return resizeDevice(image, max(want, info.Size()))
}

// Delete implements backend.Backend.
func (p *Pool) Delete(ctx context.Context, key backend.Key) error {
	defer p.account(key)
	deleted := volumeDir(key) + deletedSuffix
	if _, err := p.root.Stat(volumeDir(key)); err == nil {
		p.stopUnsharing(key)
		if err := p.release(ctx, key); err != nil {
			return err
		}
		if err := p.discard(deleted); err != nil {
			return err
		}
		if err := sys.Rename(p.root, volumeDir(key), deleted); err != nil {
			return err
		}
	} else if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	p.records.Delete(key)
	p.shared.Delete(key)
	if err := sys.Sync(p.root, volumesDir); err != nil {
		return err
	}
	return errors.Join(p.discard(deleted), p.discard(volumeDir(key)+draftSuffix))
}
