package claims

import (
	"context"
	"fmt"
	"time"

	"github.com/headroom-csi/headroom/pkg/autogrow"
)

// overlookedAfter is how long the resizer gets to take up a request.
const overlookedAfter = 500 * time.Millisecond

// nudging is how far the nudge for one request has come.
type nudging struct {
	request int64
	since   time.Time
	done    bool
}

// nudge touches a claim whose request the resizer has not taken up. The resizer puts the answers to its
// own patches in its cache, so a raise in the instant after a growth ends is overwritten there, and would
// wait for good. Any change to the claim corrects that. The mark is removed again, or Terraform would see drift.
func (s *subject) nudge(ctx context.Context) error {
	if _, marked := s.claim.Annotations[autogrow.NudgeAnnotation]; marked {
		return s.patch(ctx, fmt.Sprintf(`%q:null`, autogrow.NudgeAnnotation), "")
	}
	request := autogrow.Request(s.claim)
	if request <= autogrow.Capacity(s.claim) || request == s.claim.Status.AllocatedResources.Storage().Value() {
		return nil
	}
	if s.nudging.request != request {
		s.nudging = nudging{request: request, since: time.Now()}
	}
	if s.nudging.done {
		return nil
	}
	if wait := overlookedAfter - time.Since(s.nudging.since); wait > 0 {
		s.keeper.queue.AddAfter(s.name(), wait)
		return nil
	}
	err := s.patch(ctx, fmt.Sprintf(`%q:""`, autogrow.NudgeAnnotation), "")
	s.nudging.done = err == nil
	return err
}
