package loopfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/sys"
)

type draft struct {
	pool   *Pool
	volume backend.Volume
	dir    string
	image  *os.File
	// shared says that the image is a reflink.
	shared bool
}

// Allocate implements backend.Backend.
func (p *Pool) Allocate(ctx context.Context, volume backend.Volume) (backend.Draft, error) {
	return p.newDraft(ctx, volume, func(d *draft) error { return p.extend(d.image, 0, volume.Size) })
}

func (p *Pool) newDraft(ctx context.Context, volume backend.Volume, fill func(*draft) error) (backend.Draft, error) {
	d := &draft{pool: p, volume: volume, dir: volumeDir(volume.Key) + draftSuffix}
	var err error
	if d.image, err = p.createImage(d.dir); err == nil {
		err = fill(d)
	}
	if err != nil {
		return nil, errors.Join(err, d.Abandon(ctx))
	}
	p.account(volume.Key)
	return d, nil
}

// createImage makes dir afresh, with an empty image whose blocks will be overwritten in place.
func (p *Pool) createImage(dir string) (image *os.File, err error) {
	if err := p.discard(dir); err != nil {
		return nil, err
	}
	err = sys.Step("make "+dir, func() error {
		if err := p.root.Mkdir(dir, 0o700); err != nil {
			return err
		}
		if image, err = p.root.OpenFile(path.Join(dir, imageFile), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
			return err
		}
		if err := p.host.setCopyOnWrite(image, false); err != nil {
			return errors.Join(err, image.Close())
		}
		return nil
	})
	return image, err
}

// Path names the open image rather than its directory, which a mount could cover.
func (d *draft) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), d.image.Fd()) }

func (d *draft) Zeroed() bool { return !d.shared }

func (d *draft) Sparse() bool { return d.pool.config.Thin }

// standAlone gives a volume its own blocks now. No one writes to a snapshot, so that is marked and done later.
func (d *draft) standAlone(ctx context.Context) error {
	if !d.shared {
		// mkfs may zero a range by punching a hole.
		return d.pool.fillHoles(d.image, d.volume.Size)
	}
	info, err := d.image.Stat()
	if err != nil {
		return err
	}
	if err := d.pool.checkCopyRoom(allocated(info)); err != nil {
		return err
	}
	if d.volume.Role == backend.Snapshot {
		return sys.Step("mark the image as shared", func() error { return d.pool.root.WriteFile(path.Join(d.dir, sharedFile), nil, 0o600) })
	}
	return d.pool.unshare(ctx, d.volume.Key, d.dir)
}

func (d *draft) Commit(ctx context.Context) error {
	root, final := d.pool.root, volumeDir(d.volume.Key)
	defer d.pool.account(d.volume.Key)
	if err := d.standAlone(ctx); err != nil {
		return err
	}
	if err := sys.Step("sync image", d.image.Sync); err != nil {
		return err
	}
	record := volumeRecord{Record: d.volume.Record, SectorSize: cmp.Or(d.volume.SectorSize, d.pool.traits.Load().sectorSize)}
	if err := sys.WriteJSON(root, path.Join(d.dir, recordFile), record, sys.SurvivesPowerCut); err != nil {
		return err
	}
	if err := sys.Rename(root, d.dir, final); err != nil {
		return err
	}
	if err := sys.Sync(root, volumesDir); err != nil {
		// A repeated call must not be given a volume that a power cut would turn back into a draft.
		return errors.Join(err, root.Rename(final, d.dir))
	}
	if info, err := d.image.Stat(); err == nil {
		d.pool.records.Store(d.volume.Key, knownRecord{record, info})
	}
	if d.shared {
		d.pool.unshareSnapshot(ctx, d.volume.Key)
	}
	return d.image.Close()
}

func (d *draft) Abandon(context.Context) error {
	defer d.pool.account(d.volume.Key)
	if d.image != nil {
		_ = d.image.Close()
	}
	d.pool.shared.Delete(d.volume.Key)
	return d.pool.discard(d.dir)
}
