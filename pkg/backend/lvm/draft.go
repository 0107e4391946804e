package lvm

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// signatureArea is how much of each end of a device can hold a signature that tools act on.
const signatureArea = size.MiB

type draft struct {
	pool   *Pool
	key    backend.Key
	volume logicalVolume
	device sys.Device
	zeroed bool
}

// Allocate implements backend.Backend.
func (p *Pool) Allocate(ctx context.Context, volume backend.Volume) (backend.Draft, error) {
	return p.newDraft(ctx, volume, func(d *draft) error {
		args := []string{p.config.Group, "--wipesignatures", "n"}
		if d.zeroed = p.config.ThinPool != ""; d.zeroed {
			return d.create(ctx, append(args, "--virtualsize", bytesArg(volume.Size), "--thinpool", p.config.ThinPool)...)
		}
		if err := d.create(ctx, append(args, "--size", bytesArg(volume.Size), "--zero", "n")...); err != nil {
			return err
		}
		// The extents may have belonged to a logical volume that was not ours to wipe.
		edge := min(signatureArea, volume.Size)
		return zero(context.WithoutCancel(ctx), d.device, span{0, edge}, span{volume.Size - edge, edge})
	})
}

func (p *Pool) newDraft(ctx context.Context, volume backend.Volume, create func(*draft) error) (backend.Draft, error) {
	d := &draft{pool: p, key: volume.Key}
	d.volume = logicalVolume{Name: draftPrefix + string(volume.Key), Size: volume.Size, Tags: strings.Join(encodeTags(volume.Record), ",")}
	if err := d.Abandon(ctx); err != nil {
		return nil, err
	}
	err := create(d)
	if err == nil {
		err = d.checkSectorSize(volume)
	}
	if err != nil {
		return nil, errors.Join(err, d.Abandon(ctx))
	}
	return d, nil
}

// checkSectorSize is for a copy of a block volume, whose partition table or database may count in sectors. LVM takes its disks' size.
func (d *draft) checkSectorSize(wanted backend.Volume) error {
	if wanted.Content != backend.Block || wanted.SectorSize == 0 {
		return nil
	}
	actual, err := d.device.IntAttribute("queue/logical_block_size")
	if err == nil && actual != wanted.SectorSize {
		return errs.Invalid.Errorf("its source is a block volume with sectors of %d bytes, and the volume group %s has sectors of %d: use a loop pool, which keeps them, or a group on disks like the source's",
			wanted.SectorSize, d.pool.config.Group, actual)
	}
	return err
}

// create runs lvcreate, with the draft's name and tags after the given arguments.
func (d *draft) create(ctx context.Context, args ...string) error {
	p := d.pool
	args = append(args, "--yes", "--name", d.volume.Name)
	for tag := range strings.SplitSeq(d.volume.Tags, ",") {
		args = append(args, "--addtag", tag)
	}
	err := p.apply(ctx, change{
		verb: "lvcreate", args: args, needs: d.volume.Size,
		remember: func(i *inventory) (err error) {
			if d.volume.UUID, err = p.uuidOf(d.volume.Name); err == nil {
				i.put(d.volume)
			}
			return err
		},
	})
	if err == nil {
		d.device, err = p.activate(ctx, d.volume)
	}
	return err
}

func (d *draft) Path() string { return d.device.Path }

func (d *draft) Zeroed() bool { return d.zeroed }

func (d *draft) Sparse() bool { return d.pool.config.ThinPool != "" }

func (d *draft) Commit(ctx context.Context) error {
	if err := withWritable(d.device, func(*os.File) error { return nil }); err != nil {
		return err
	}
	return d.pool.rename(ctx, d.volume, volumeName(d.key))
}

func (d *draft) Abandon(ctx context.Context) error { return d.pool.removeDraft(ctx, d.volume.Name) }

func (p *Pool) removeDraft(ctx context.Context, name string) error {
	volume, ok := p.named(name)
	if !ok {
		return nil
	}
	// Only a copy has a tenant's bytes in it, and needs the wipe.
	if record, _ := decodeTags(volume.Tags); record.Source != "" {
		key, _ := keyAfter(draftPrefix, name)
		return p.discard(ctx, key, volume)
	}
	return p.remove(ctx, name)
}
