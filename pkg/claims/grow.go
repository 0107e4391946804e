package claims

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/metrics"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
)

const (
	// poolSlack is left in a pool. A claim that loses a race for the rest can only be taken back to just over its size, and that must fit.
	poolSlack = 64 * size.MiB
	// holdFor is how long a refusal is believed.
	holdFor = 10 * time.Second
)

func (s *subject) name() cache.ObjectName { return cache.MetaObjectToName(s.claim) }

func (k *kept) setBlocked(name cache.ObjectName, reason string) {
	if k.blocked != reason && k.blocked != "" {
		metrics.AutoGrowBlocked.DeleteLabelValues(name.Namespace, name.Name, k.blocked)
	}
	if k.blocked = reason; reason != "" {
		metrics.AutoGrowBlocked.WithLabelValues(name.Namespace, name.Name, reason).Set(1)
	}
}

func (s *subject) grow(ctx context.Context, need *router.Need) error {
	request := autogrow.Request(s.claim)
	if autogrow.Refused(s.claim) && s.claim.Annotations[autogrow.RaisedAnnotation] == size.Format(request) {
		return s.takeBack(ctx)
	}
	// A need from before the present request is either being met or out of date.
	if need == nil || need.Want == 0 || need.Size < request {
		s.setBlocked(s.name(), "")
		return nil
	}
	target, obstacle := s.target(need)
	if target <= need.Size {
		s.setBlocked(s.name(), obstacle.reason)
		obstacle.occasion = fmt.Sprint(need.Size, s.settings.Limit)
		return s.say(ctx, obstacle)
	}
	err := s.request(ctx, target)
	if apierrors.IsForbidden(err) {
		return s.afterForbidden(ctx, need, target, err)
	}
	if err != nil {
		return err
	}
	metrics.AutoGrowths.WithLabelValues().Inc()
	s.setBlocked(s.name(), "")
	slog.InfoContext(ctx, "raised a claim", "claim", s.name().String(), "from", request, "to", target, "why", need.Why)
	return s.say(ctx, warning(reasonRaised, "Raised the claim from %s to %s: %s.", size.Format(request), size.Format(target), need.Why).normal())
}

// target returns as much of the wanted size as may be had, and what stands in the way of more.
func (s *subject) target(need *router.Need) (int64, *event) {
	target, obstacle := s.settings.Limit, warning(reasonLimit, "The claim is at its limit of %s, and %s. Raise %s.",
		size.Format(s.settings.Limit), need.Why, autogrow.LimitAnnotation)
	if target <= need.Size {
		return target, obstacle
	}
	if fits := size.RoundDown(need.Most-poolSlack, autogrow.Step); fits < target {
		target, obstacle = fits, warning(reasonPoolFull, "The volume has no room to grow, and %s. Add space to its pool.", need.Why)
	}
	if time.Now().Before(s.holdUntil) && s.ceiling.bytes < target {
		target, obstacle = s.ceiling.bytes, warning(s.ceiling.reason, "The claim cannot grow, and %s: %s.", need.Why, s.ceiling.why)
	}
	return min(target, max(need.Want, need.Size+1)), obstacle
}

// ceiling is a size above which a request was just refused.
type ceiling struct {
	bytes       int64
	reason, why string
}

func (s *subject) hold(c ceiling) { s.ceiling, s.holdUntil = c, time.Now().Add(holdFor) }

// afterForbidden takes what a quota leaves. The rules are read only now, so an idle controller reads nothing.
func (s *subject) afterForbidden(ctx context.Context, need *router.Need, tried int64, refusal error) error {
	rules, err := autogrow.ReadRules(ctx, s.keeper.client, s.claim.Namespace)
	if err != nil {
		return err
	}
	if allowed := rules.Allow(s.claim, 0); allowed.Most < tried {
		s.hold(ceiling{size.RoundDown(allowed.Most, size.MiB), reasonQuota, "raise " + allowed.Rule})
	} else {
		s.hold(ceiling{0, reasonForbidden, refusal.Error()})
	}
	return s.grow(ctx, need)
}

// takeBack lowers a request of our own that the node refused. Its next report says what fits now.
func (s *subject) takeBack(ctx context.Context) error {
	refused, capacity := autogrow.Request(s.claim), autogrow.Capacity(s.claim)
	least := autogrow.JustOver(capacity)
	if least >= refused {
		s.setBlocked(s.name(), reasonPoolFull)
		return s.say(ctx, warning(reasonPoolFull, "Not even %s fits, and Kubernetes allows no lower request. Add space to the volume's pool.", size.Format(refused)))
	}
	if err := s.request(ctx, least); err != nil {
		return err
	}
	// Halving the step ends a refusal that the node's figures do not foresee.
	s.hold(ceiling{size.RoundDown(capacity+(refused-capacity)/2, autogrow.Step), reasonPoolFull, "its node refused " + size.Format(refused)})
	return s.say(ctx, warning(reasonTakenBack, "The node refused %s, so the request is back at %s.", size.Format(refused), size.Format(least)))
}

// request sets the claim's size, and marks the request as ours.
func (s *subject) request(ctx context.Context, bytes int64) error {
	text := size.Format(bytes)
	return s.patch(ctx, fmt.Sprintf(`%q:%q`, autogrow.RaisedAnnotation, text), fmt.Sprintf(`"resources":{"requests":{"storage":%q}}`, text))
}

// patch changes one annotation and the given part of the spec, unless the claim has changed since it was read.
func (s *subject) patch(ctx context.Context, annotation, spec string) error {
	patch := fmt.Appendf(nil, `{"metadata":{"resourceVersion":%q,"annotations":{%s}},"spec":{%s}}`, s.claim.ResourceVersion, annotation, spec)
	_, err := s.keeper.client.PersistentVolumeClaims(s.claim.Namespace).Patch(ctx, s.claim.Name, types.MergePatchType, patch, meta.PatchOptions{})
	return err
}
