package lvm

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/headroom-csi/headroom/pkg/backend"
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
}

// Allocate implements backend.Backend.
func (p *Pool) Allocate(ctx context.Context, volume backend.Volume) (backend.Draft, error) {
	d := &draft{pool: p, key: volume.Key}
	d.volume = logicalVolume{Name: draftPrefix + string(volume.Key), Size: volume.Size}
	if err := d.Abandon(ctx); err != nil {
		return nil, err
	}
	if err := d.allocate(ctx, encodeTags(volume.Record)); err != nil {
		return nil, errors.Join(err, d.Abandon(ctx))
	}
	return d, nil
}

func (d *draft) allocate(ctx context.Context, tags []string) error {
	p := d.pool
	d.volume.Tags = strings.Join(tags, ",")
	args := []string{"--yes", "--name", d.volume.Name, "--wipesignatures", "n"}
	for _, tag := range tags {
		args = append(args, "--addtag", tag)
	}
	if d.Zeroed() {
		args = append(args, "--virtualsize", bytesArg(d.volume.Size), "--thinpool", p.config.ThinPool)
	} else {
		args = append(args, "--size", bytesArg(d.volume.Size), "--zero", "n")
	}
	err := p.apply(ctx, change{
		verb: "lvcreate", args: append(args, p.config.Group), needs: d.volume.Size,
		remember: func(i *inventory) (err error) {
			if d.volume.UUID, err = p.uuidOf(d.volume.Name); err == nil {
				i.put(d.volume)
			}
			return err
		},
	})
	if err != nil {
		return err
	}
	if d.device, err = p.activate(ctx, d.volume); err != nil || d.Zeroed() {
		return err
	}
	// The extents may have belonged to a logical volume that was not ours to wipe.
	edge := min(signatureArea, d.volume.Size)
	return zero(context.WithoutCancel(ctx), d.device, span{0, edge}, span{d.volume.Size - edge, edge})
}

func (d *draft) Path() string { return d.device.Path }

func (d *draft) Zeroed() bool { return d.pool.config.ThinPool != "" }

func (d *draft) Commit(ctx context.Context) error {
	if err := withWritable(d.device, func(*os.File) error { return nil }); err != nil {
		return err
	}
	return d.pool.rename(ctx, d.volume, volumeName(d.key))
}

func (d *draft) Abandon(ctx context.Context) error { return d.pool.removeDraft(ctx, d.volume.Name) }

// removeDraft skips the wipe, because no tenant has written to a draft.
func (p *Pool) removeDraft(ctx context.Context, name string) error {
	if !p.holds(name) {
		return nil
	}
	return p.remove(ctx, name)
}
