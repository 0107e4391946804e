package watchdog

import (
	"context"
	"log/slog"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/backend/lvm"
)

const (
	pollEvery = time.Second
	// suspendLimit is far above the moment for which an lvm command holds a volume.
	suspendLimit = 3 * time.Second
)

// Run thaws and resumes whatever outlives its limit, until ctx ends. groups are the volume groups of the LVM pools.
func Run(ctx context.Context, stateDir string, groups []string) {
	// Each has its own loop, so that an lvm command that hangs keeps nothing else waiting.
	for _, group := range groups {
		since := map[string]time.Time{}
		go wait.UntilWithContext(ctx, func(ctx context.Context) { since = resumeOverdue(ctx, group, since) }, pollEvery)
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) { ThawOverdue(ctx, stateDir) }, pollEvery)
}

// resumeOverdue takes and returns the time since which each volume has been seen suspended.
func resumeOverdue(ctx context.Context, group string, before map[string]time.Time) map[string]time.Time {
	now := map[string]time.Time{}
	for _, name := range lvm.Suspended(group) {
		since, seen := before[name]
		if !seen {
			since = time.Now()
		}
		if time.Since(since) < suspendLimit {
			now[name] = since
		} else if err := lvm.Resume(ctx, group, name); err != nil {
			slog.WarnContext(ctx, "cannot resume a logical volume", "name", group+"/"+name, "error", err)
		} else {
			slog.WarnContext(ctx, "resumed a logical volume that was left suspended", "name", group+"/"+name)
		}
	}
	return now
}
