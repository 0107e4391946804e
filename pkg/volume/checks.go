package volume

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
)

const retryTrialEvery = 5 * time.Second

// ErrUndecided is in the error of a check that could not finish. It is repeated, and counts against nothing.
var ErrUndecided = errors.New("the check could not finish")

// nodeChecks is what a node of a cluster finds out before a claim depends on it.
type nodeChecks struct {
	node func(context.Context) error

	mu sync.Mutex
	// filesystems maps the name of each that was asked for to why the kernel cannot mount it, or to nil.
	filesystems map[string]error
}

// tryPool closes a pool to new volumes if a trial fails, and repeats the trial in the background until it passes.
func (m *Manager) tryPool(ctx context.Context, p *pool.Pool) {
	if m.checks.node == nil {
		return
	}
	var last string
	passes := func(ctx context.Context) bool {
		reason, finished := "", true
		for _, err := range []error{m.checks.node(ctx), tryDraft(ctx, p)} {
			if err != nil && !errors.Is(err, ErrUndecided) {
				reason = err.Error()
			}
			finished = finished && err == nil
		}
		if reason != last && reason != "" {
			slog.WarnContext(ctx, "the pool takes no new volumes", "pool", p.Spec.Name, "reason", reason)
		}
		last = reason
		p.CloseToNew(reason)
		return finished
	}
	if passes(ctx) {
		return
	}
	go func() {
		_ = wait.PollUntilContextCancel(ctx, retryTrialEvery, false, func(ctx context.Context) (bool, error) { return passes(ctx), nil })
	}()
}

// tryDraft makes the smallest volume, short of making it visible, and frees it.
func tryDraft(ctx context.Context, p *pool.Pool) error {
	if room, err := p.Room(pool.ForGrowth); err != nil || room < p.Granule() {
		return ErrUndecided
	}
	// No volume can have this name, and two pools can share a volume group.
	plan := backend.Volume{Key: KeyOf("\x00trial " + p.ID()), Size: p.Granule(), Record: backend.Record{Format: backend.VolumeFormat, Content: backend.Block}}
	draft, err := allocate(ctx, p, plan, pool.ForGrowth)
	if err == nil {
		err = draft.Abandon(ctx)
	}
	switch {
	case errors.Is(err, errs.NoSpace):
		return ErrUndecided
	case err != nil:
		return fmt.Errorf("a trial volume failed (%w): remove that cause, and the pool opens by itself", err)
	}
	return nil
}

// CheckFilesystem fails if this is a node of a cluster, and its kernel cannot mount that type. nil stands for raw block.
func (m *Manager) CheckFilesystem(filesystem fs.Type) error {
	c := &m.checks
	if c.node == nil || filesystem == nil {
		return nil
	}
	err := fs.CheckKernel(filesystem)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.filesystems == nil {
		c.filesystems = map[string]error{}
	}
	c.filesystems[filesystem.Name()] = err
	return err
}

// MissingFilesystems returns a finding for each type that CheckFilesystem last refused.
func (m *Manager) MissingFilesystems() (findings []Finding) {
	c := &m.checks
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(c.filesystems)) {
		if err := c.filesystems[name]; err != nil {
			findings = append(findings, Finding{Reason: FilesystemMissing, Message: err.Error()})
		}
	}
	return findings
}
