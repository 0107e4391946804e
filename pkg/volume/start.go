package volume

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

// Config describes a node.
type Config struct {
	Node  string
	Pools []pool.Spec
	// StateDir holds notes that no volume depends on. See docs/format.md.
	StateDir string
	// Patience is how long Start waits for pools to open.
	Patience time.Duration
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

// Start opens the node's pools. One that fails is retried; Pools tells which did.
func Start(ctx context.Context, config Config) (*Manager, error) {
	book, err := openBook(config.StateDir)
	if err != nil {
		return nil, fmt.Errorf("%w: set --state-dir to a writable directory", err)
	}
	m := &Manager{node: config.Node, book: book}
	m.pools = pool.Start(ctx, config.Pools, func(ctx context.Context, spec pool.Spec) (*pool.Pool, error) {
		p, err := pool.Open(ctx, spec, book.root)
		if err == nil {
			releaseIdle(ctx, p)
		}
		return p, err
	}, config.Patience)
	return m, nil
}

// releaseIdle detaches the filesystem volumes that a killed call left attached and unmounted.
// Block volumes are left, because the kernel does not know whether one is published.
func releaseIdle(ctx context.Context, p *pool.Pool) {
	stored, err := p.List()
	for _, one := range stored {
		if (Info{Volume: one}).IsBlock() {
			continue
		}
		if device, _ := p.Attached(one.Key); device.Exists() && !device.Claimed() {
			err = errors.Join(err, p.Detach(ctx, one.Key))
		}
	}
	if err != nil {
		slog.Warn("cannot detach idle volumes", "pool", p.Spec.Name, "error", err)
	}
}

// Close gives up the pools. Mounted volumes stay mounted.
func (m *Manager) Close() error { return errors.Join(m.pools.Close(), m.book.root.Close()) }
