package lvm

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// Capturing implements backend.Backend.
func (p *Pool) Capturing() backend.Capturing {
	if p.config.ThinPool != "" {
		return backend.Sharing
	}
	return backend.Leaning
}

// Capture implements backend.Backend. lvcreate freezes a mounted filesystem by itself.
func (p *Pool) Capture(ctx context.Context, from backend.Key, to backend.Volume) (backend.Draft, error) {
	source, err := p.find(from)
	if err != nil {
		return nil, err
	}
	if p.Capturing() == backend.Leaning {
		if err := loadTarget("snapshot"); err != nil {
			return nil, err
		}
	}
	captured, err := p.newDraft(ctx, to, func(d *draft) error {
		if _, err := p.activate(ctx, source); err != nil {
			return err
		}
		args := []string{"--snapshot", p.fullName(source.Name)}
		if d.volume.Size = source.Size; p.Capturing() == backend.Sharing {
			if err := d.create(ctx, append(args, "--setactivationskip", "n")...); err != nil {
				return err
			}
			return p.extend(ctx, &d.volume, to.Size)
		}
		// A size in bytes, because lvcreate takes 100%ORIGIN as "at most".
		d.volume.Origin, d.volume.OriginSize = source.Name, strconv.FormatInt(source.Size, 10)
		d.volume.Size = backend.LeaningSize(source.Size, p.granule)
		if err := d.create(ctx, append(args, "--chunksize", "64k", "--size", bytesArg(d.volume.Size))...); err != nil {
			return err
		}
		// LVM has trimmed it to what the origin can fill.
		err := p.Refresh(ctx)
		if trimmed, ok := p.named(d.volume.Name); ok {
			d.volume = trimmed
		}
		return err
	})
	if err == nil {
		return captured, nil
	}
	if exit := (*sys.ExitError)(nil); errors.As(err, &exit) && alreadyFrozen.MatchString(exit.Output) {
		err = errs.Precondition.Errorf("the filesystem is frozen, and this kernel lets LVM snapshot only one that it freezes itself: remove the fsfreeze hook")
	}
	// A command that failed may have left the source half prepared.
	_, settleErr := p.settle(ctx, source)
	return nil, errors.Join(err, settleErr)
}

var alreadyFrozen = regexp.MustCompile(`suspend ioctl on \S+ failed: Device or resource busy`)

// isLeanedOn reports whether one of our thick snapshots needs the volume.
func (p *Pool) isLeanedOn(volume logicalVolume) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, other := range p.inventory.volumes {
		if other.Origin == volume.Name {
			return true
		}
	}
	return false
}

// split makes a thick snapshot a plain logical volume, so that the old blocks in it can be wiped.
func (p *Pool) split(ctx context.Context, volume *logicalVolume) error {
	if volume.Origin == "" {
		return nil
	}
	volume.Origin = ""
	return p.apply(ctx, change{
		verb: "lvconvert", args: []string{"--yes", "--splitsnapshot", p.fullName(volume.Name)},
		remember: func(i *inventory) error { i.put(*volume); return nil },
		done:     func(i *inventory) bool { return i.volumes[volume.Name].Origin == "" },
	})
}

// Read implements backend.Backend.
func (p *Pool) Read(ctx context.Context, key backend.Key, use func(blocks.Image) error) error {
	volume, ok := p.named(draftPrefix + string(key))
	if !ok {
		var err error
		if volume, err = p.find(key); err != nil {
			return err
		}
	}
	device, err := p.activate(ctx, volume)
	if err != nil {
		return err
	}
	file, err := os.Open(device.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	image := blocks.NewImage(file, volume.servedSize())
	if p.config.ThinPool != "" {
		if err := p.markUnmapped(ctx, volume, image.Map); err != nil {
			slog.WarnContext(ctx, "cannot tell which blocks a thin volume has, so all are read", "name", p.fullName(volume.Name), "error", err)
			image.Mark(0, image.Size(), blocks.Data)
		} else {
			image.Allocated = image.DataBytes()
		}
	}
	return errors.Join(use(image), p.checkValid(volume))
}

// checkValid fails if the kernel has given up a thick snapshot.
func (p *Pool) checkValid(volume logicalVolume) error {
	if volume.Origin == "" {
		return nil
	}
	found, err := askMapper(question{command: unix.DM_TABLE_STATUS, uuid: p.mapperUUID(volume.UUID)})
	if err == nil && !strings.Contains(found.status, "/") {
		return errs.Damaged.Errorf("LVM's snapshot %s is no longer valid (%q): check the disk, then delete the snapshot and take another", p.fullName(volume.Name), found.status)
	}
	return err
}
