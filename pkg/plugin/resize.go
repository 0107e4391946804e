package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/size"
)

type resize struct {
	*session
	force    bool
	timeout  time.Duration
	template string
}

func (s *session) resizeCommand() *cobra.Command {
	r := &resize{session: s}
	cmd := &cobra.Command{
		Use:   "resize (pvc/NAME | statefulset/NAME) SIZE",
		Short: "Grow a claim, or all the claims of a StatefulSet and its template",
		Example: `  kubectl headroom resize pvc/data 20Gi
  kubectl headroom resize pvc/data +5Gi
  kubectl headroom resize statefulset/db +50%

  # Take back a request that could not be met, by naming the size that the claim has
  kubectl headroom resize pvc/data 10Gi`,
		Args: cobra.RangeArgs(2, 3),
		RunE: s.running(r.run),
		ValidArgsFunction: s.completing(func(ctx context.Context) ([]string, error) {
			claims, claimErr := s.client.CoreV1().PersistentVolumeClaims(s.namespace).List(ctx, meta.ListOptions{})
			sets, setErr := s.client.AppsV1().StatefulSets(s.namespace).List(ctx, meta.ListOptions{})
			return append(namesOf("pvc/", claims.Items), namesOf("statefulset/", sets.Items)...), errors.Join(claimErr, setErr)
		}),
	}
	s.offerDryRun(cmd)
	cmd.Flags().BoolVar(&r.force, "force", false, "grow a claim although its owner applies its size")
	cmd.Flags().DurationVar(&r.timeout, "timeout", 5*time.Minute, "how long to wait for the space")
	cmd.Flags().StringVar(&r.template, "template", "", "which claim template, if the StatefulSet has several")
	return cmd
}

func (r *resize) run(ctx context.Context, args []string) error {
	kind, name, _ := strings.Cut(strings.Join(args[:len(args)-1], "/"), "/")
	wish, err := parseWish(args[len(args)-1])
	if err != nil {
		return err
	}
	switch kind = strings.ToLower(kind); {
	case name != "" && slices.Contains([]string{"pvc", "persistentvolumeclaim", "persistentvolumeclaims"}, kind):
		return r.claim(ctx, name, wish)
	case name != "" && slices.Contains([]string{"sts", "statefulset", "statefulsets", "statefulset.apps"}, kind):
		return r.statefulSet(ctx, name, wish)
	}
	return fmt.Errorf("%q names no claim or StatefulSet: write pvc/NAME or statefulset/NAME", args[0])
}

// wish is a size, or an increase.
type wish struct {
	text     string
	bytes    int64
	increase size.Amount
}

func parseWish(text string) (w wish, err error) {
	w.text = strings.TrimSpace(text)
	amount, relative := strings.CutPrefix(w.text, "+")
	switch {
	case relative:
		w.increase, err = size.ParseIncrease(amount)
	case strings.HasSuffix(amount, "%"):
		err = fmt.Errorf("%q is ambiguous: write +%s to add that much", text, amount)
	default:
		w.bytes, err = size.Parse(amount)
	}
	if err == nil && w.increase.Percent == 0 && w.bytes+w.increase.Bytes < size.MiB {
		err = fmt.Errorf("%q is under 1Mi: add a unit, as in 20Gi", text)
	}
	return w, err
}

func (w wish) from(present int64) int64 {
	if w.increase.Percent > 0 {
		return size.RoundUp(present+w.increase.Of(present), size.MiB)
	}
	return cmp.Or(w.bytes, present+w.increase.Bytes)
}

func (r *resize) claim(ctx context.Context, name string, wish wish) error {
	pvc, err := r.client.CoreV1().PersistentVolumeClaims(r.namespace).Get(ctx, name, meta.GetOptions{})
	if err != nil {
		return err
	}
	cluster, err := r.load(ctx)
	if err != nil {
		return err
	}
	capacity := autogrow.Capacity(pvc)
	target := wish.from(capacity)
	if request := autogrow.Request(pvc); target <= capacity && request > capacity && pvc.Status.Phase == core.ClaimBound {
		target = min(autogrow.JustOver(capacity), request)
		r.notef("Kubernetes lets a request be lowered only to more than the claim has, so it goes to %s.", size.Format(target))
	} else if target < min(capacity, request) {
		return fmt.Errorf("pvc/%s has %s, and a volume never shrinks: copy its data to a smaller claim", name, size.Format(capacity))
	}
	c := cluster.Describe(pvc)
	if err := r.check(ctx, cluster, []repair.Claim{c}, target); err != nil {
		return err
	}
	start := time.Now()
	if err := r.request(ctx, pvc, target, ""); err != nil {
		return err
	}
	return r.awaitAll(ctx, []repair.Claim{c}, target, start)
}

// check refuses, before anything changes, what the class, a quota or a pool would refuse later.
func (r *resize) check(ctx context.Context, cluster *repair.Cluster, claims []repair.Claim, target int64) error {
	rules, err := autogrow.ReadRules(ctx, r.client.CoreV1(), r.namespace)
	if err != nil {
		r.noteUnchecked(cluster, unread(repair.Quotas, err))
	} else {
		r.noteUnchecked(cluster)
	}
	var charged int64
	type place struct{ node, pool string }
	taken := map[place]int64{}
	for _, c := range claims {
		if err := r.checkClaim(cluster, c); err != nil {
			return fmt.Errorf("pvc/%s: %w", c.Name, err)
		}
		if allowed := rules.Allow(c.PersistentVolumeClaim, charged); target > allowed.Most {
			return fmt.Errorf("pvc/%s: %s allows it at most %s: ask for that, or raise the rule", c.Name, allowed.Rule, size.Format(allowed.Most))
		}
		charged += max(0, target-autogrow.Request(c.PersistentVolumeClaim))
		if c.Volume == nil {
			continue
		}
		p, at := cluster.Pool(c.Node, c.Volume.Pool), place{c.Node, c.Volume.Pool}
		if most := c.Volume.Size + max(0, p.Free-taken[at]); target > most {
			return fmt.Errorf("pvc/%s: %s does not fit in pool %q on node %q: the largest size that fits is %s; ask for that, or add space to the pool",
				c.Name, size.Format(target), p.Name, c.Node, size.Format(most))
		}
		taken[at] += max(0, target-c.Volume.Size)
	}
	return nil
}

func (r *resize) checkClaim(cluster *repair.Cluster, c repair.Claim) error {
	switch owner := autogrow.OwnerOf(c); {
	case c.Status.Phase != core.ClaimBound:
		return errors.New("it is not bound, and only a bound claim can grow: wait for its pod, or make it again at the new size")
	case !c.Ours && cluster.Read(repair.PVs):
		return errors.New("it is not a headroom volume: raise it with kubectl patch")
	case c.Class != nil && !repair.AllowsExpansion(c.Class):
		return fmt.Errorf("its class does not allow expansion: run `%s`", repair.ExpansionFix(c.Class))
	case owner != nil && !r.force:
		return fmt.Errorf("%s applies its size, and %s: raise %s, or pass --force", owner.Name, owner.Harm, owner.Raise)
	case c.Volume == nil && cluster.Read(repair.PVs) && cluster.Doubt(c.Node) == "":
		return fmt.Errorf("its volume on node %q is out of reach: see `kubectl headroom doctor`", c.Node)
	}
	return nil
}

// request sets a claim's size. With a version, it fails if the claim has changed since.
func (r *resize) request(ctx context.Context, pvc *core.PersistentVolumeClaim, target int64, version string) error {
	var options meta.PatchOptions
	if r.dryRun {
		options.DryRun = []string{meta.DryRunAll}
	}
	precondition := ""
	if version != "" {
		precondition = fmt.Sprintf(`"metadata":{"resourceVersion":%q},`, version)
	}
	patch := fmt.Appendf(nil, `{%s"spec":{"resources":{"requests":{"storage":%q}}}}`, precondition, size.Format(target))
	if _, err := r.client.CoreV1().PersistentVolumeClaims(r.namespace).Patch(ctx, pvc.Name, types.MergePatchType, patch, options); err != nil {
		return err
	}
	r.sayf("pvc/%s: asked for %s, has %s%s", pvc.Name, size.Format(target), size.Format(autogrow.Capacity(pvc)), r.dryRunSuffix())
	return nil
}

// raise brings claims to at least a size. It lowers no request.
func (r *resize) raise(ctx context.Context, claims []repair.Claim, target int64) error {
	start := time.Now()
	for _, c := range claims {
		err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
			pvc, err := r.client.CoreV1().PersistentVolumeClaims(r.namespace).Get(ctx, c.Name, meta.GetOptions{})
			if err != nil || autogrow.Request(pvc) >= target {
				return err
			}
			return r.request(ctx, pvc, target, pvc.ResourceVersion)
		})
		if err != nil {
			return err
		}
	}
	return r.awaitAll(ctx, claims, target, start)
}

func (r *resize) awaitAll(ctx context.Context, claims []repair.Claim, target int64, start time.Time) error {
	if r.dryRun {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	for _, c := range claims {
		if err := r.await(ctx, c.Name, target); err != nil {
			return fmt.Errorf("pvc/%s: %w", c.Name, err)
		}
		r.sayf("pvc/%s: has %s after %s", c.Name, size.Format(target), time.Since(start).Round(10*time.Millisecond))
	}
	return nil
}

func (r *resize) await(ctx context.Context, name string, target int64) error {
	start, said := time.Now(), ""
	err := wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		pvc, err := r.client.CoreV1().PersistentVolumeClaims(r.namespace).Get(ctx, name, meta.GetOptions{})
		switch {
		case err != nil:
			return false, err
		case autogrow.Capacity(pvc) >= target:
			return true, nil
		case autogrow.Refused(pvc):
			return false, fmt.Errorf("refused %s. To take the request back, resize it to %s", repair.ResizeError(pvc), size.Format(autogrow.Capacity(pvc)))
		}
		state, _ := new(repair.Cluster).Growth(repair.Claim{PersistentVolumeClaim: pvc})
		if state != said && time.Since(start) > 3*time.Second {
			r.notef("pvc/%s: %s", name, state)
			said = state
		}
		return false, nil
	})
	if ctx.Err() != nil {
		return errors.New("stopped waiting; the request stands, and `kubectl headroom status` shows how it goes")
	}
	return err
}
