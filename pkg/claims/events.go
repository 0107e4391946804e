package claims

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/router"
)

// The reasons of our events, beside those of package volume.
const (
	reasonRaised    = "AutoGrow"
	reasonTakenBack = "AutoGrowTakenBack"
	reasonInvalid   = "AutoGrowInvalid"
	reasonOwned     = "AutoGrowSkipped"
	reasonLimit     = "AutoGrowAtLimit"
	reasonQuota     = "AutoGrowAtQuota"
	reasonPoolFull  = "AutoGrowPoolFull"
	reasonForbidden = "AutoGrowForbidden"
	reasonHealthy   = "VolumeHealthy"
)

type event struct {
	kind, reason, message string
	// occasion tells one happening from the next of the same reason.
	occasion string
}

func warning(reason, format string, args ...any) *event {
	message := fmt.Sprintf(format, args...)
	return &event{core.EventTypeWarning, reason, message, message}
}

func (e *event) normal() *event {
	e.kind = core.EventTypeNormal
	return e
}

// say writes an event, once for each occasion, whichever replica comes first.
func (s *subject) say(ctx context.Context, e *event) error {
	if e == nil {
		return nil
	}
	id := fmt.Sprintf("%.8x", sha256.Sum256([]byte(string(s.claim.UID)+e.reason+e.occasion)))
	if s.said[e.reason] == id {
		return nil
	}
	now := meta.Now()
	_, err := s.keeper.client.Events(s.claim.Namespace).Create(ctx, &core.Event{
		ObjectMeta: meta.ObjectMeta{Name: strings.TrimRight(fmt.Sprintf("%.200s", s.claim.Name), ".-") + "." + id},
		InvolvedObject: core.ObjectReference{
			APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: s.claim.Namespace, Name: s.claim.Name, UID: s.claim.UID,
		},
		Type: e.kind, Reason: e.reason, Message: fmt.Sprintf("%.1000s", e.message),
		Source: core.EventSource{Component: driver.Name}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, meta.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) && !apierrors.HasStatusCause(err, core.NamespaceTerminatingCause) {
		return err
	}
	if s.said == nil {
		s.said = map[string]string{}
	}
	s.said[e.reason] = id
	return nil
}

func (s *subject) reportHealth(ctx context.Context, health *router.Health) error {
	if health == nil {
		return nil
	}
	var events []*event
	for _, finding := range health.Findings {
		events = append(events, warning(fmt.Sprintf("%.64s", finding.Reason), "%s", finding.Message))
	}
	if len(events) == 0 {
		events = append(events, warning(reasonHealthy, "Nothing is wrong with the volume any more.").normal())
	}
	for _, e := range events {
		e.occasion = fmt.Sprint(health.Since.UnixNano())
		if err := s.say(ctx, e); err != nil {
			return err
		}
	}
	return nil
}
