package lvm

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
)

// inventory is the pool as LVM last reported it, with our own changes since.
type inventory struct {
	total, free, returning int64
	// metadataFree is how much longer the group's description can get. Between two reports it errs on the low side.
	metadataFree int64
	// dependents maps the name of a logical volume to that of a snapshot, not ours, that LVM would remove with it.
	dependents map[string]string
	// volumes holds, by name, the logical volumes that carry our tags.
	volumes map[string]logicalVolume
}

func (i *inventory) has(name string) bool {
	_, ok := i.volumes[name]
	return ok
}

// put adds a logical volume or changes its size.
func (i *inventory) put(volume logicalVolume) {
	if i.metadataFree -= segmentText; !i.has(volume.Name) {
		i.metadataFree -= volumeText + int64(len(volume.Tags))
	}
	i.drop(volume.Name)
	i.volumes[volume.Name] = volume
	i.count(volume, 1)
}

func (i *inventory) drop(name string) {
	i.count(i.volumes[name], -1)
	delete(i.volumes, name)
}

func (i *inventory) count(volume logicalVolume, sign int64) {
	i.free -= sign * volume.Size
	if strings.HasPrefix(volume.Name, deletedPrefix) {
		i.returning += sign * volume.Size
	}
}

// keyAfter returns the key in a name that is prefix, a key, and for a deleted volume a suffix.
func keyAfter(prefix, name string) (backend.Key, bool) {
	rest, ok := strings.CutPrefix(name, prefix)
	if prefix == deletedPrefix {
		rest, _, _ = strings.Cut(rest, "-")
	}
	return backend.Key(rest), ok && backend.Key(rest).Valid()
}

// poolID returns the UUID of the group, or of the thin pool once that is found fit for use.
func (r report) poolID(config Config) (string, error) {
	if config.ThinPool == "" {
		return plainUUID(r.Groups[0].UUID), nil
	}
	name := config.Group + "/" + config.ThinPool
	index := slices.IndexFunc(r.Volumes, func(v logicalVolume) bool { return v.Name == config.ThinPool })
	if index < 0 || r.Volumes[index].Layout != "thin,pool" {
		return "", errs.Unavailable.Errorf("there is no thin pool %s: make it with `lvcreate --type thin-pool --size SIZE %[1]s`", name)
	}
	uuid := r.Volumes[index].UUID
	for _, segment := range r.Segments {
		if segment.UUID == uuid && segment.Zero != "1" {
			return "", errs.Unavailable.Errorf("the thin pool %s does not zero new blocks, so a volume could read a deleted one's data: run `lvchange --zero y %[1]s`", name)
		}
	}
	return plainUUID(uuid), nil
}

// spareOf returns what a thin pool never promises. A block that was once shared is overwritten
// by taking a new one, and the old one is freed only afterwards, so a pool with none to spare stalls.
func (r report) spareOf(thinPool logicalVolume) int64 {
	const chunks = 16
	spare := int64(1)
	for _, segment := range r.Segments {
		if chunk, err := strconv.ParseInt(segment.ChunkSize, 10, 64); err == nil && segment.UUID == thinPool.UUID {
			spare = max(spare, chunks*chunk)
		}
	}
	return size.RoundUp(spare, r.Groups[0].ExtentSize)
}

// adopt makes a report the inventory. The caller holds p.turn.
func (p *Pool) adopt(found report) error {
	id, err := found.poolID(p.config)
	if err != nil {
		return err
	}
	if id != p.id {
		return errs.Unavailable.Errorf("%s is no longer the pool %s: attach the right disks, or restart the driver to use the new one", p.config.Group, p.id)
	}
	group := found.Groups[0]
	next := inventory{total: group.Size, free: group.Free, volumes: map[string]logicalVolume{}, dependents: found.foreignDependents()}
	var thinPromised int64
	for _, volume := range found.Volumes {
		if volume.Name == p.config.ThinPool {
			next.total = size.Scale(max(0, volume.Size-found.spareOf(volume)), p.config.Overcommit)
		}
		if !volume.isThin() {
			volume.ThinPool = ""
		} else {
			volume.Origin = ""
		}
		if volume.ThinPool != p.config.ThinPool {
			continue
		}
		thinPromised += volume.Size
		if _, ours := decodeTags(volume.Tags); ours {
			next.put(volume)
		}
	}
	next.free, next.metadataFree = group.Free, group.MetadataFree
	if p.config.ThinPool != "" {
		next.free = next.total - thinPromised
	}

	p.rememberGroup(found)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inventory, p.missing = next, ""
	if group.Missing > 0 {
		p.missing = fmt.Sprintf("the volume group %s lacks %d of its devices: attach them", p.config.Group, group.Missing)
	}
	return nil
}
