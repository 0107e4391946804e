package watchdog

import (
	"context"
	"log/slog"
	"slices"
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
	// It has its own loop, so that an lvm command that hangs keeps no thaw waiting.
	if len(groups) > 0 {
		var seen []string
		go wait.UntilWithContext(ctx, func(ctx context.Context) { seen = resumeOverdue(ctx, stateDir, groups, seen) }, suspendLimit)
	}
	wait.UntilWithContext(ctx, func(ctx context.Context) { ThawOverdue(ctx, stateDir) }, pollEvery)
}

// resumeOverdue resumes the volumes that were suspended at the look before too, and returns the others that are suspended now.
func resumeOverdue(ctx context.Context, stateDir string, groups, before []string) (now []string) {
	for _, name := range lvm.Suspended(groups...) {
		if !slices.Contains(before, name) {
			now = append(now, name)
		} else if err := lvm.Resume(ctx, stateDir, name); err != nil {
			slog.WarnContext(ctx, "cannot resume a logical volume", "name", name, "error", err)
		} else {
			slog.WarnContext(ctx, "resumed a logical volume that was left suspended", "name", name)
		}
	}
	return now
}
