package claims

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"strings"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/router"
)

// The reasons of our events, beside those of package volume.
const (
	reasonRaised     = "AutoGrow"
	reasonTakenBack  = "AutoGrowTakenBack"
	reasonInvalid    = "AutoGrowInvalid"
	reasonOwned      = "AutoGrowSkipped"
	reasonLimit      = "AutoGrowAtLimit"
	reasonQuota      = "AutoGrowAtQuota"
	reasonPoolFull   = "AutoGrowPoolFull"
	reasonForbidden  = "AutoGrowForbidden"
	reasonHealthy    = "VolumeHealthy"
	reasonNodeServes = "StorageReady"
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

func (e *event) id(about types.UID) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(string(about)+e.reason+e.occasion)))
}

// write writes an event, once for each occasion, whichever replica comes first.
func (k *Keeper) write(ctx context.Context, about core.ObjectReference, e *event) error {
	now := meta.Now()
	_, err := k.client.Events(cmp.Or(about.Namespace, meta.NamespaceDefault)).Create(ctx, &core.Event{
		ObjectMeta:     meta.ObjectMeta{Name: strings.TrimRight(fmt.Sprintf("%.200s", about.Name), ".-") + "." + e.id(about.UID)},
		InvolvedObject: about,
		Type:           e.kind, Reason: e.reason, Message: fmt.Sprintf("%.1000s", e.message),
		Source: core.EventSource{Component: driver.Name}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, meta.CreateOptions{})
	if apierrors.IsAlreadyExists(err) || apierrors.HasStatusCause(err, core.NamespaceTerminatingCause) {
		return nil
	}
	return err
}

// say writes an event on the claim, unless this replica has done so.
func (s *subject) say(ctx context.Context, e *event) error {
	if e == nil {
		return nil
	}
	id := e.id(s.claim.UID)
	if s.said[e.reason] == id {
		return nil
	}
	claim := core.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: s.claim.Namespace, Name: s.claim.Name, UID: s.claim.UID}
	if err := s.keeper.write(ctx, claim, e); err != nil {
		return err
	}
	if s.said == nil {
		s.said = map[string]string{}
	}
	s.said[e.reason] = id
	return nil
}

// healthEvents returns an event for each finding, or else the given one. health may be nil.
func healthEvents(health *router.Health, allWell *event) (events []*event) {
	if health == nil {
		return nil
	}
	for _, finding := range health.Findings {
		events = append(events, warning(fmt.Sprintf("%.64s", finding.Reason), "%s", finding.Message))
	}
	if len(events) == 0 {
		events = append(events, allWell.normal())
	}
	for _, e := range events {
		e.occasion = fmt.Sprint(health.Since.UnixNano())
	}
	return events
}

func (s *subject) reportHealth(ctx context.Context, health *router.Health) error {
	for _, e := range healthEvents(health, warning(reasonHealthy, "Nothing is wrong with the volume any more.")) {
		if err := s.say(ctx, e); err != nil {
			return err
		}
	}
	return nil
}

// reportNodeHealth uses the node's name as its UID, as kubelet does and `kubectl describe` expects.
func (k *Keeper) reportNodeHealth(ctx context.Context, name string, health *router.Health) error {
	node := core.ObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: types.UID(name)}
	for i, e := range healthEvents(health, warning(reasonNodeServes, "Every pool takes new volumes again.")) {
		// Several pools can have the same reason.
		e.occasion += fmt.Sprint("/", i)
		if err := k.write(ctx, node, e); err != nil {
			return err
		}
	}
	return nil
}
