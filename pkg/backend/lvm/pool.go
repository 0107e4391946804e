// Package lvm keeps volumes as thick or thin logical volumes of one volume group.
package lvm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// lockDir is LVM's own, which every user of a group must share.
const lockDir = "/run/lock/lvm"

// Config describes a pool.
type Config struct {
	Group string
	// ThinPool, if set, is the thin pool in Group that holds the volumes.
	ThinPool   string
	Overcommit float64
	// State is a directory on another disk, which remembers the group's UUID and devices.
	State *os.Root
}

// Pool implements backend.Backend.
type Pool struct {
	config    Config
	id        string
	groupUUID string
	granule   int64
	owner     *sys.Lock
	// running is inherited by each lvm command. One that outlives a killed
	// driver thus keeps the next driver waiting until its change is visible.
	running *sys.Lock
	wiper   *wiper
	// deleted wakes the wiper, which starts only once the pool is open.
	deleted chan struct{}

	// turn lets one lvm command run at a time, as LVM's own lock would, and guards group.
	turn  sync.Mutex
	group knownGroup
	// reporting is held for as long as a report's process lives, so that a dead device collects only one.
	reporting sync.Mutex
	// dumping guards the thin pool's snapshot of its metadata.
	dumping sync.Mutex

	mu        sync.Mutex
	inventory inventory
	// doubt is why the last report failed. While it is set, the inventory may be wrong.
	doubt error
	// missing says which devices the group lacks, if any.
	missing string
}

// Open takes ownership of a pool and finishes what a crash left.
func Open(ctx context.Context, config Config) (*Pool, error) {
	if err := sys.RequireTool("lvm", "lvm2"); err != nil {
		return nil, err
	}
	p := &Pool{config: config, deleted: make(chan struct{}, 1)}
	if err := p.open(ctx); err != nil {
		_ = p.Close()
		return nil, err
	}
	p.wiper = startWiper(context.WithoutCancel(ctx), p)
	return p, nil
}

func (p *Pool) open(ctx context.Context) error {
	if err := os.MkdirAll(lockDir, 0o700); err != nil {
		return err
	}
	// The locks go by name, so that they can be held before the first report is read.
	lockPath := filepath.Join(lockDir, "headroom@"+p.config.Group+"@"+p.config.ThinPool)
	var err error
	if p.owner, err = sys.Own(ctx, lockPath+"@owner"); err != nil {
		return err
	}
	if p.running, err = sys.TakeLock(ctx, lockPath+"@commands", reportTimeout); err != nil {
		return fmt.Errorf("an lvm command of an earlier run has not ended (%w): wait for it", err)
	}
	if err := p.loadTargets(); err != nil {
		return err
	}
	p.group = recallGroup(p.config.State, p.config.Group)
	found, err := p.findReport(ctx)
	if err != nil {
		return err
	}
	if p.id, err = found.poolID(p.config); err != nil {
		return err
	}
	p.groupUUID, p.granule = plainUUID(found.Groups[0].UUID), found.Groups[0].ExtentSize
	if err := p.adopt(found); err != nil {
		return err
	}
	p.recover(ctx)
	return nil
}

// loadTargets makes sure that the kernel can activate the pool's volumes.
func (p *Pool) loadTargets() error {
	if _, err := askMapper(question{command: unix.DM_DEV_STATUS, uuid: "LVM-"}); err != nil {
		return fmt.Errorf("the device mapper is not available (%w): run `modprobe dm_mod`, and give a container the host's /dev", err)
	}
	if p.config.ThinPool != "" {
		return loadTarget("thin-pool")
	}
	// A volume that has a snapshot needs it. Others work without, and Capture tries again.
	if err := loadTarget("snapshot"); err != nil {
		slog.Warn("the pool can take no snapshots", "group", p.config.Group, "reason", err)
	}
	return nil
}

// recover resumes volumes that a killed command left suspended, and removes drafts.
// What fails is left for the next call on that volume, so that it blocks no other.
func (p *Pool) recover(ctx context.Context) {
	// A killed reader may have left it. Mostly there is none, which is an error.
	_ = p.releaseMetadata()
	// By name, volumes come before drafts, of which one may be the snapshot of a suspended volume.
	volumes := p.startingWith("")
	slices.SortFunc(volumes, func(a, b logicalVolume) int { return strings.Compare(a.Name, b.Name) })
	for _, volume := range volumes {
		var err error
		if _, isDraft := keyAfter(draftPrefix, volume.Name); isDraft {
			err = p.removeDraft(ctx, volume.Name)
		} else {
			_, err = p.settle(ctx, volume)
		}
		if err != nil {
			slog.Warn("cannot recover a logical volume", "name", p.fullName(volume.Name), "error", err)
		}
	}
}

// startingWith returns our logical volumes whose names start with prefix.
func (p *Pool) startingWith(prefix string) []logicalVolume {
	p.mu.Lock()
	defer p.mu.Unlock()
	var volumes []logicalVolume
	for name, volume := range p.inventory.volumes {
		if strings.HasPrefix(name, prefix) {
			volumes = append(volumes, volume)
		}
	}
	return volumes
}

// ID implements backend.Backend.
func (p *Pool) ID() string { return p.id }

// Granule implements backend.Backend.
func (p *Pool) Granule() int64 { return p.granule }

// ReadsZeros implements backend.Backend. A thick volume's extents may have been someone else's.
func (p *Pool) ReadsZeros() bool { return p.config.ThinPool != "" }

// Space implements backend.Backend.
func (p *Pool) Space() (backend.Space, error) {
	p.mu.Lock()
	space := backend.Space{Total: p.inventory.total, Free: max(0, p.inventory.free), Returning: p.inventory.returning, Shortage: p.missing}
	space.Promised = space.Total - p.inventory.free
	space.Used = space.Promised
	doubt, metadataFree := p.doubt, p.inventory.metadataFree
	p.mu.Unlock()
	if doubt != nil {
		return backend.Space{}, doubt
	}
	if p.config.ThinPool != "" && space.Shortage == "" {
		thin, err := askMapper(question{command: unix.DM_TABLE_STATUS, uuid: p.thinPoolUUID()})
		if err != nil {
			return backend.Space{}, err
		}
		// An inactive thin pool does not say how full it is.
		if thin.status != "" {
			var full float64
			full, space.Shortage = readThinStatus(thin.status, p.config.Overcommit > 1)
			space.Used = size.Scale(space.Total, full/p.config.Overcommit)
			space.Overcommitted = p.config.Overcommit > 1
			space.CopyRoom = size.Scale(space.Total, max(0, thinFullAt/100.0-full)/p.config.Overcommit)
		}
	}
	if space.Shortage != "" {
		space.Free, space.Returning, space.Danger = 0, 0, space.Shortage
	}
	p.limitByMetadata(&space, metadataFree)
	return space, nil
}

// Refresh implements backend.Backend.
func (p *Pool) Refresh(ctx context.Context) error {
	p.turn.Lock()
	defer p.turn.Unlock()
	// A caller that gives up says nothing about the pool, so it must not leave it in doubt.
	return p.reread(context.WithoutCancel(ctx))
}

// Close implements backend.Backend.
func (p *Pool) Close() (err error) {
	if p.wiper != nil {
		p.wiper.stop()
	}
	for _, lock := range []*sys.Lock{p.running, p.owner} {
		if lock != nil {
			err = errors.Join(err, lock.Close())
		}
	}
	return err
}
