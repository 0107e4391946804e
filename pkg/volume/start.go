package volume

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
	"github.com/headroom-csi/headroom/pkg/watchdog"
)

// Config describes a node.
type Config struct {
	Node  string
	Pools []pool.Spec
	// StateDir holds notes that no volume depends on. See docs/format.md.
	StateDir string
	// Patience is how long Start waits for pools to open.
	Patience time.Duration
	// FreezeLimit is the longest that a copy may keep a filesystem frozen.
	FreezeLimit time.Duration
	// CheckNode, if set, says what keeps the node from serving pods. Each pool is then tried before it takes a volume.
	CheckNode func(context.Context) error
	// Open opens a pool, given the state directory. It is pool.Open, except in simulations.
	Open func(context.Context, pool.Spec, *os.Root) (*pool.Pool, error)
}

// CheckHost fails, naming the fix, if this process could not serve volumes.
func CheckHost() error {
	if !sys.HasCapability(unix.CAP_SYS_ADMIN) {
		return errors.New("mounting takes CAP_SYS_ADMIN, which this process lacks: run it as root, or in a privileged container")
	}
	if err := fs.RequireTools(); err != nil {
		return err
	}
	// Read-only views of block volumes are loop devices in every kind of pool.
	_, err := loop.Scan()
	return err
}

// Start opens the node's pools. One that fails is retried; Pools tells which did. Copies end with ctx.
func Start(ctx context.Context, config Config) (*Manager, error) {
	book, err := openBook(config.StateDir)
	if err != nil {
		return nil, fmt.Errorf("%w: set --state-dir to a writable directory", err)
	}
	m := &Manager{
		node: config.Node, book: book, freezer: watchdog.Freezer{StateDir: config.StateDir, Limit: config.FreezeLimit},
		jobs: jobs{lifetime: ctx, byKey: map[backend.Key]*job{}}, readers: readers{counts: map[backend.Key]int{}}, slots: newSlots(),
	}
	m.checks.node = config.CheckNode
	m.pools = pool.Start(ctx, config.Pools, func(ctx context.Context, spec pool.Spec) (*pool.Pool, error) {
		p, err := config.Open(ctx, spec, book.root)
		// Only now is the pool's last owner sure to have ended. An application goes on even if its pool does not open.
		watchdog.ThawOverdue(ctx, config.StateDir)
		if err != nil {
			return nil, err
		}
		stored, err := p.List()
		m.resumeSnapshots(p, stored)
		if err := errors.Join(err, releaseIdle(ctx, p, stored)); err != nil {
			slog.Warn("cannot detach idle volumes", "pool", p.Spec.Name, "error", err)
		}
		m.tryPool(ctx, p)
		return p, nil
	}, config.Patience)
	return m, nil
}

// releaseIdle detaches the filesystem volumes that a killed call left attached and unmounted.
// Block volumes are left, because the kernel does not know whether one is published.
func releaseIdle(ctx context.Context, p *pool.Pool, stored []backend.Volume) (err error) {
	for _, one := range stored {
		if (Info{Volume: one}).IsBlock() {
			continue
		}
		if device, _ := p.Attached(one.Key); device.Exists() && !device.Claimed() {
			err = errors.Join(err, p.Detach(ctx, one.Key))
		}
	}
	return err
}

// Close gives up the pools. Mounted volumes stay mounted.
func (m *Manager) Close() error {
	m.StopCopies()
	return errors.Join(m.pools.Close(), m.book.root.Close())
}
