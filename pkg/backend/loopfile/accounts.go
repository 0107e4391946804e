package loopfile

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
)

// copyMargin is what a copy may have in flight when it looks at the free space.
const copyMargin = 32 * size.MiB

type usage struct{ promised, allocated int64 }

// accounts keeps running totals, so that asking for a pool's space costs one statfs.
type accounts struct {
	dir    *os.File
	config Config
	// host names the filesystem that holds the pool.
	host string
	// owed is promised but not yet allocated. Pools on the same filesystem must leave it.
	owed atomic.Int64

	mu      sync.Mutex
	volumes map[backend.Key]usage
	total   usage
	// settled is allocated plus available at the last full count. Our volumes' writes
	// and discards leave that sum alone, so it caps what a stale count would offer.
	settled int64
}

// neighbours holds the *accounts of every open pool, as keys.
var neighbours sync.Map

func openAccounts(dir *os.File, host string, config Config) *accounts {
	a := &accounts{dir: dir, config: config, host: host, volumes: map[backend.Key]usage{}}
	neighbours.Store(a, nil)
	return a
}

func (a *accounts) close() { neighbours.Delete(a) }

func allocated(info fs.FileInfo) int64 {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return min(stat.Blocks*512, info.Size())
}

func (a *accounts) keys() []backend.Key {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Keys(a.volumes))
}

// measure calls stat under the lock, so that an older look never replaces a newer one.
// At most own of the image's blocks are its own.
func (a *accounts) measure(key backend.Key, own int64, stat func() (fs.FileInfo, error)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	before, now := a.volumes[key], usage{}
	switch info, err := stat(); {
	case err == nil:
		now = usage{info.Size(), min(own, allocated(info))}
		a.volumes[key] = now
	case errors.Is(err, os.ErrNotExist):
		delete(a.volumes, key)
	default:
		return
	}
	a.total.promised += now.promised - before.promised
	a.total.allocated += now.allocated - before.allocated
	a.owed.Store(max(0, size.Scale(a.total.promised, 1/a.config.Overcommit)-a.total.allocated))
}

type hostSpace struct {
	whole, available int64
	readOnly         bool
}

func (a *accounts) hostSpace() (hostSpace, error) {
	var host unix.Statfs_t
	if err := unix.Fstatfs(int(a.dir.Fd()), &host); err != nil {
		return hostSpace{}, errs.Unavailable.Errorf("cannot read %s (%w): check its disk", a.config.Dir, err)
	}
	return hostSpace{int64(host.Blocks) * host.Frsize, int64(host.Bavail) * host.Frsize, host.Flags&unix.ST_RDONLY != 0}, nil
}

// settle marks the end of a full count.
func (a *accounts) settle() error {
	host, err := a.hostSpace()
	a.mu.Lock()
	defer a.mu.Unlock()
	if err == nil {
		a.settled = a.total.allocated + host.available
	}
	return err
}

// space is told whether the volumes can give blocks back to the filesystem.
func (a *accounts) space(holes bool) (backend.Space, error) {
	a.mu.Lock()
	total, settled := a.total, a.settled
	a.mu.Unlock()
	host, err := a.hostSpace()
	if err != nil {
		return backend.Space{}, err
	}
	kept := a.config.Reserve.Of(host.whole) + a.owedByNeighbours()
	backing := total.allocated + host.available
	if holes {
		backing = min(backing, settled)
	}
	backing = max(0, backing-kept)

	space := backend.Space{Promised: total.promised, Used: total.allocated, Overcommitted: a.config.Overcommit > 1}
	// Copies stop short of the danger below, so that the volumes' own writes still have somewhere to go.
	space.CopyRoom = max(0, host.available-max(kept, host.whole/10)-copyMargin)
	if a.config.Size > 0 {
		space.CopyRoom = min(space.CopyRoom, max(0, a.config.Size-total.allocated))
	}
	if a.config.Size > 0 && a.config.Size <= backing && host.available > kept {
		backing = a.config.Size
	} else {
		backing = min(backing, cmp.Or(a.config.Size, backing))
		space.Shortage = fmt.Sprintf("the filesystem under %s has %s available, of which %s must stay free",
			a.config.Dir, size.Format(size.RoundDown(host.available, size.MiB)), size.Format(size.RoundUp(kept, size.MiB)))
	}
	space.Total = size.Scale(backing, a.config.Overcommit)
	switch {
	case host.readOnly:
		space.Danger = fmt.Sprintf("the filesystem under %s is read-only: check its disk and remount it", a.config.Dir)
		space.Shortage = space.Danger
	case total.promised-total.allocated > host.available && host.available <= max(kept, host.whole/10):
		space.Danger = fmt.Sprintf("the filesystem under %s is nearly full, and its volumes were promised more than is left: free or add space", a.config.Dir)
	case host.available > kept:
		space.Free = max(0, space.Total-total.promised)
	}
	return space, nil
}

// checkSpare fails unless the filesystem can lend that much without touching its reserve or a neighbour's promise.
func (a *accounts) checkSpare(bytes int64) error {
	host, err := a.hostSpace()
	if err == nil && bytes > host.available-a.config.Reserve.Of(host.whole)-a.owedByNeighbours() {
		return errs.NoSpace.Errorf("the filesystem under %s cannot spare %s", a.config.Dir, size.Format(bytes))
	}
	return err
}

func (a *accounts) owedByNeighbours() (owed int64) {
	for key := range neighbours.Range {
		if other, _ := key.(*accounts); other != a && other.host == a.host {
			owed += other.owed.Load()
		}
	}
	return owed
}
