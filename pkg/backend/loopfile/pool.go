// Package loopfile keeps volumes as files in a directory and serves them through loop devices.
package loopfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

// The layout of a pool's directory. See docs/format.md.
const (
	poolFile          = "pool.json"
	volumesDir        = "volumes"
	recordFile        = "volume.json"
	imageFile         = "image"
	sharedFile        = "shared"
	draftSuffix       = ".new"
	deletedSuffix     = ".gone"
	replacementSuffix = ".own"
)

// Config describes a pool.
type Config struct {
	Dir string
	// Size caps the pool. Zero means whatever the host filesystem has.
	Size int64
	// Reserve is left free on the host filesystem.
	Reserve    size.Amount
	Thin       bool
	Overcommit float64
	// State is a directory on another disk, which remembers where the pool was last seen.
	State *os.Root
}

// Pool implements backend.Backend.
type Pool struct {
	config Config
	id     string
	// root pins the directory, so an unmount cannot redirect us to the disk beneath.
	root   *os.Root
	dir    *os.File
	host   host
	owner  *sys.Lock
	traits atomic.Pointer[traits]
	// probing guards the probe's scratch file, and refilling.
	probing sync.Mutex
	// stopRefilling is set once holes are being refilled.
	stopRefilling func()
	accounts      *accounts
	// records maps a backend.Key to its knownRecord.
	records sync.Map
	// shared maps the backend.Key of each reflinked image to an *atomic.Int64 of its rewritten bytes, and unsharing maps some to their unsharing.
	shared, unsharing sync.Map
}

// Open takes ownership of a pool, making it if the directory holds none, and clears what a crash left.
func Open(ctx context.Context, config Config) (*Pool, error) {
	if err := loop.Check(); err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(config.Dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("the directory %s does not exist: create it, or mount its disk", config.Dir)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: set dir to a directory that this process may write to", err)
	}
	p := &Pool{config: config, root: root}
	p.traits.Store(&traits{sectorSize: largeSector, unknown: errors.New("it has not begun")})
	if err := p.open(ctx); err != nil {
		_ = p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Pool) open(ctx context.Context) (err error) {
	if p.owner, err = sys.Own(ctx, p.config.Dir); err != nil {
		return err
	}
	if p.dir, err = p.root.Open("."); err != nil {
		return err
	}
	if p.host, err = hostOf(p.dir); err != nil {
		return err
	}
	if p.id, err = p.identify(); err != nil {
		return err
	}
	if _, err := loop.Scan(); err != nil {
		return err
	}
	if err := p.sweep(); err != nil {
		return err
	}
	p.accounts = openAccounts(p.dir, p.host.id, p.config)
	// Listing reads every record.
	if _, err := p.List(); err != nil {
		return err
	}
	return p.Refresh(ctx)
}

// sweep removes half-made and half-deleted volumes.
func (p *Pool) sweep() error {
	// A killed predecessor's last rename must be on disk before we act on it.
	if err := sys.Sync(p.root, volumesDir); err != nil {
		return err
	}
	replaced, err := p.keys(replacementSuffix)
	for _, key := range replaced {
		err = errors.Join(err, p.endReplacement(key))
	}
	if err != nil {
		return err
	}
	for _, suffix := range []string{draftSuffix, deletedSuffix} {
		keys, err := p.keys(suffix)
		if err != nil {
			return err
		}
		for _, key := range keys {
			if err := p.discard(volumeDir(key) + suffix); err != nil {
				return err
			}
		}
	}
	return nil
}

// keys lists the volume directories whose name ends in suffix. Other names are not ours.
func (p *Pool) keys(suffix string) ([]backend.Key, error) {
	entries, err := fs.ReadDir(p.root.FS(), volumesDir)
	var keys []backend.Key
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), suffix); ok && entry.IsDir() && backend.Key(name).Valid() {
			keys = append(keys, backend.Key(name))
		}
	}
	return keys, err
}

func (p *Pool) removeAll(name string) error {
	if _, err := p.root.Lstat(name); err != nil {
		return sys.IgnoreMissing(err)
	}
	return sys.Step("remove "+name, func() error { return p.root.RemoveAll(name) })
}

// discard removes a directory that may hold an image, whose space is free when this returns.
func (p *Pool) discard(dir string) error {
	name := path.Join(dir, imageFile)
	if info, err := p.root.Lstat(name); err == nil && info.Mode().IsRegular() && p.host.sharesBlocks() {
		// If this fails, the space only comes later.
		_ = p.withFile(name, os.O_WRONLY, p.host.free)
	}
	return p.removeAll(dir)
}

func (p *Pool) withFile(name string, mode int, use func(*os.File) error) error {
	file, err := p.root.OpenFile(name, mode, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return use(file)
}

func volumeDir(key backend.Key) string { return path.Join(volumesDir, string(key)) }
func imagePath(key backend.Key) string { return path.Join(volumeDir(key), imageFile) }

// ID implements backend.Backend.
func (p *Pool) ID() string { return p.id }

// Filesystem returns the same text for pools that share their free space.
func (p *Pool) Filesystem() string { return p.host.id }

// Granule implements backend.Backend.
func (p *Pool) Granule() int64 { return size.MiB }

// ReadsZeros implements backend.Backend.
func (p *Pool) ReadsZeros() bool { return true }

// Space implements backend.Backend.
func (p *Pool) Space() (backend.Space, error) {
	found := p.traits.Load()
	space, err := p.accounts.space(p.config.Thin || found.makesHoles)
	if found.unknown != nil {
		space.Closed = fmt.Sprintf("a scratch file in %s cannot be written (%v): free some space there, make it writable, or check its disk", p.config.Dir, found.unknown)
	}
	return space, err
}

// Refresh implements backend.Backend.
func (p *Pool) Refresh(ctx context.Context) error {
	if err := p.probe(ctx); err != nil {
		return err
	}
	keys, err := p.keys("")
	if err != nil {
		return err
	}
	for _, key := range slices.Compact(slices.Sorted(slices.Values(append(keys, p.accounts.keys()...)))) {
		if known, _ := p.known(key); known.Role == backend.Snapshot {
			p.unshareSnapshot(ctx, key)
		}
		p.account(key)
	}
	return p.accounts.settle()
}

// account records what a volume or its draft takes on disk now.
func (p *Pool) account(key backend.Key) {
	own := size.Max
	value, _ := p.shared.Load(key)
	if rewritten, shared := value.(*atomic.Int64); shared {
		own = rewritten.Load()
	}
	p.accounts.measure(key, own, func() (fs.FileInfo, error) {
		// In the order of a volume's life, so that a rename between two looks cannot hide it.
		info, err := p.root.Stat(path.Join(volumeDir(key)+draftSuffix, imageFile))
		if err != nil {
			return p.root.Stat(imagePath(key))
		}
		return info, nil
	})
}

// Close implements backend.Backend.
func (p *Pool) Close() error {
	p.probing.Lock()
	defer p.probing.Unlock()
	if p.stopRefilling != nil {
		p.stopRefilling()
	}
	if p.accounts != nil {
		for _, key := range p.accounts.keys() {
			p.stopUnsharing(key)
		}
		p.accounts.close()
	}
	err := p.root.Close()
	if p.dir != nil {
		err = errors.Join(err, p.dir.Close())
	}
	if p.owner != nil {
		err = errors.Join(err, p.owner.Close())
	}
	return err
}
