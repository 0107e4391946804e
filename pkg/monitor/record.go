package monitor

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// recordClaim makes a volume's record name the claim in its order, so that `adopt` gives it back to that one.
// It follows every look, so it is tried until it holds. The write is slow on LVM, and no sample waits for it.
func (m *Monitor) recordClaim(ctx context.Context, w *watched) {
	last := w.last.Load()
	usable := last.Content != "" && last.Problem == nil
	if !usable || last.Claim == w.order.Load().Claim || !w.recording.CompareAndSwap(false, true) {
		return
	}
	go func() {
		m.recording.Lock()
		err := m.SetClaim(ctx, w.id, w.order.Load().Claim)
		m.recording.Unlock()
		if err != nil && !errors.Is(err, errs.Busy) {
			slog.WarnContext(ctx, "cannot record a volume's claim", "volume", w.id.String(), "error", err)
			// The attempt itself counts as a change, which brings the next look at once.
			select {
			case <-ctx.Done():
			case <-time.After(examineEvery):
			}
		}
		w.recording.Store(false)
	}()
}
