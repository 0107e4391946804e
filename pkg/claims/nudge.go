package claims

import (
	"context"
	"fmt"
	"time"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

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
	if wait := overlookedAfter - time.Since(s.nudging.since); s.nudging.done || wait > 0 {
		if wait > 0 {
			s.keeper.queue.AddAfter(s.name(), wait)
		}
		return nil
	}
	err := s.patch(ctx, fmt.Sprintf(`%q:""`, autogrow.NudgeAnnotation), "")
	s.nudging.done = err == nil
	return err
}

// patch changes one annotation and the given part of the spec, unless the claim has changed since it was read.
func (s *subject) patch(ctx context.Context, annotation, spec string) error {
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q,"annotations":{%s}},"spec":{%s}}`, s.claim.ResourceVersion, annotation, spec)
	_, err := s.keeper.client.PersistentVolumeClaims(s.claim.Namespace).Patch(ctx, s.claim.Name, types.MergePatchType, patch, meta.PatchOptions{})
	return err
}
