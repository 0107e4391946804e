package lvm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

func volumeName(key backend.Key) string { return volumePrefix + string(key) }

func (p *Pool) named(name string) (logicalVolume, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	volume, ok := p.inventory.volumes[name]
	return volume, ok
}

func (p *Pool) find(key backend.Key) (logicalVolume, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	volume, ok := p.inventory.volumes[volumeName(key)]
	switch {
	case ok:
		return volume, nil
	case p.doubt != nil:
		return volume, p.doubt
	}
	return volume, backend.Missing(key)
}

func (p *Pool) describe(key backend.Key, volume logicalVolume) backend.Volume {
	record, _ := decodeTags(volume.Tags)
	problem := cmp.Or(record.Check(), p.checkNotWiped(volume))
	return backend.Volume{Record: record, Key: key, Size: volume.servedSize(), Leans: volume.Origin != "", Problem: problem}
}

// Has implements backend.Backend.
func (p *Pool) Has(key backend.Key) bool {
	_, ok := p.named(volumeName(key))
	return ok
}

// Lookup implements backend.Backend.
func (p *Pool) Lookup(key backend.Key) (backend.Volume, error) {
	volume, err := p.find(key)
	if err != nil {
		return backend.Volume{}, err
	}
	return p.describe(key, volume), nil
}

// List implements backend.Backend.
func (p *Pool) List() ([]backend.Volume, error) {
	var volumes []backend.Volume
	for _, volume := range p.startingWith(volumePrefix) {
		if key, ok := keyAfter(volumePrefix, volume.Name); ok {
			volumes = append(volumes, p.describe(key, volume))
		}
	}
	return volumes, nil
}

// SetClaim implements backend.Backend.
func (p *Pool) SetClaim(ctx context.Context, key backend.Key, claim string) error {
	volume, err := p.find(key)
	if err != nil {
		return err
	}
	wanted := encodeTag("claim", claim)
	args, tags := []string{"--addtag", wanted}, []string{wanted}
	for tag := range strings.SplitSeq(volume.Tags, ",") {
		if !strings.HasPrefix(tag, encodeTag("claim", "")) {
			tags = append(tags, tag)
		} else if tag != wanted {
			args = append(args, "--deltag", tag)
		}
	}
	volume.Tags = strings.Join(tags, ",")
	return p.apply(ctx, change{
		verb: "lvchange", args: append(args, p.fullName(volume.Name)),
		remember: func(i *inventory) error { i.put(volume); return nil },
	})
}

// Grow implements backend.Backend.
func (p *Pool) Grow(ctx context.Context, key backend.Key, want int64) error {
	volume, err := p.find(key)
	if err != nil {
		return err
	}
	if err := p.extend(ctx, &volume, want); err != nil {
		// The failure has brought a fresh report.
		return cmp.Or(p.knownDependent(volume), err)
	}
	return nil
}

func (p *Pool) extend(ctx context.Context, volume *logicalVolume, want int64) error {
	if needs := want - volume.Size; needs > 0 {
		volume.Size = want
		args := []string{"--size", bytesArg(want), p.fullName(volume.Name)}
		// LVM refuses to extend an active origin, though the kernel can. So only the metadata changes, and settle loads it.
		// The snapshot keeps its length, and writes past that take nothing from its store.
		if p.isLeanedOn(*volume) {
			args = append(args, "--driverloaded", "n")
		}
		err := p.apply(ctx, change{
			verb: "lvextend", args: args, needs: needs,
			remember: func(i *inventory) error { i.put(*volume); return nil },
			done:     func(i *inventory) bool { return i.volumes[volume.Name].Size >= want },
		})
		if err != nil {
			return err
		}
	}
	_, err := p.settle(ctx, *volume)
	return err
}

// settle makes the kernel's device, if there is one, agree with LVM's metadata.
func (p *Pool) settle(ctx context.Context, volume logicalVolume) (sys.Device, error) {
	found, err := p.mappingOf(volume)
	if err != nil || !found.device.Exists() {
		return sys.Device{}, err
	}
	if found.unsettled || found.device.CheckSize(volume.servedSize()) != nil {
		if err := p.apply(ctx, change{verb: "lvchange", args: []string{"--refresh", p.fullName(volume.Name)}}); err != nil {
			return sys.Device{}, err
		}
	}
	return found.device, found.device.CheckSize(volume.servedSize())
}

func (p *Pool) activate(ctx context.Context, volume logicalVolume) (sys.Device, error) {
	if found, err := p.mappingOf(volume); err != nil {
		return sys.Device{}, err
	} else if !found.device.Exists() || found.empty {
		// For a thick snapshot, lvchange asks whether the origin may become active too.
		if err := p.apply(ctx, change{verb: "lvchange", args: []string{"--yes", "--activate", "y", "--ignoreactivationskip", p.fullName(volume.Name)}}); err != nil {
			return sys.Device{}, err
		}
	}
	device, err := p.settle(ctx, volume)
	if err == nil && !device.Exists() {
		err = fmt.Errorf("%s did not become active: check it with lvs", p.fullName(volume.Name))
	}
	return device, err
}

// Attach implements backend.Backend.
func (p *Pool) Attach(ctx context.Context, key backend.Key) (sys.Device, error) {
	volume, err := p.find(key)
	if err != nil {
		return sys.Device{}, err
	}
	return p.activate(ctx, volume)
}

// Attached implements backend.Backend.
func (p *Pool) Attached(key backend.Key) (sys.Device, error) {
	volume, err := p.find(key)
	if err != nil {
		return sys.Device{}, err
	}
	found, err := p.mappingOf(volume)
	return found.device, err
}

// Detach implements backend.Backend. An active volume costs nothing, and activating it again takes a command.
func (p *Pool) Detach(context.Context, backend.Key) error { return nil }

// Delete implements backend.Backend.
func (p *Pool) Delete(ctx context.Context, key backend.Key) error {
	if err := p.removeDraft(ctx, draftPrefix+string(key)); err != nil {
		return err
	}
	volume, err := p.find(key)
	if errors.Is(err, errs.NotFound) {
		return nil
	}
	if err != nil {
		return err
	}
	if p.isLeanedOn(volume) {
		return errs.Busy.Errorf("a snapshot or a clone is being copied from it: this goes on when that has ended or is deleted")
	}
	return p.discard(ctx, key, volume)
}

// discard frees a logical volume that may hold a tenant's bytes.
func (p *Pool) discard(ctx context.Context, key backend.Key, volume logicalVolume) error {
	err := sys.WhileBusy(func() error {
		found, err := p.mappingOf(volume)
		if err == nil && found.opens > 0 {
			return unix.EBUSY
		}
		return err
	})
	switch {
	case errors.Is(err, unix.EBUSY):
		return errs.InUse.Errorf("%s is mounted or open", p.fullName(volume.Name))
	case err != nil:
		return err
	case p.config.ThinPool != "":
		return p.remove(ctx, volume.Name)
	}
	if err := p.refuseDependents(ctx, volume); err != nil {
		return err
	}
	if err := p.split(ctx, &volume); err != nil {
		return err
	}
	// The suffix lets the same key be made and deleted again while this one is wiped.
	err = p.rename(ctx, volume, deletedPrefix+string(key)+"-"+rand.Text()[:6])
	if errors.Is(err, errMetadataFull) {
		return p.wipeInPlace(context.WithoutCancel(ctx), volume)
	}
	p.wakeWiper()
	return err
}

func (p *Pool) rename(ctx context.Context, volume logicalVolume, to string) error {
	from := volume.Name
	volume.Name = to
	return p.apply(ctx, change{
		verb: "lvrename", args: []string{p.config.Group, from, to},
		remember: func(i *inventory) error { i.drop(from); i.put(volume); return nil },
		done:     func(i *inventory) bool { return i.has(to) && !i.has(from) },
	})
}

func (p *Pool) remove(ctx context.Context, name string) error {
	volume, ok := p.named(name)
	if !ok {
		return nil
	}
	if err := p.refuseDependents(ctx, volume); err != nil {
		return err
	}
	err := p.apply(ctx, change{
		// LVM applies the selection under its own lock, so it also spares a snapshot that was made a moment ago.
		verb: "lvremove", args: []string{"--yes", "--select", withoutDependents, p.fullName(name)},
		remember: func(i *inventory) error {
			if found, err := p.mappingOf(volume); err != nil || found.device.Exists() {
				return errors.Join(fmt.Errorf("lvremove left %s", p.fullName(name)), err)
			}
			i.drop(name)
			return nil
		},
		done: func(i *inventory) bool { return !i.has(name) },
	})
	if err != nil {
		return cmp.Or(p.knownDependent(volume), err)
	}
	return nil
}
