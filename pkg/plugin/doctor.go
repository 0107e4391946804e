package plugin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
)

// Diagnosis is the result of `doctor`.
type Diagnosis struct {
	Findings  []Finding `json:"findings"`
	Unchecked []string  `json:"unchecked,omitempty"`
}

// Finding is one thing that is wrong.
type Finding struct {
	Check   string `json:"check"`
	Object  string `json:"object"`
	Problem string `json:"problem"`
	Fix     string `json:"fix,omitempty"`
	// Advice does not change the exit code.
	Advice bool `json:"advice,omitempty"`
}

type doctor struct {
	*view
	driverNamespace string
	findings        []Finding
}

func (d *doctor) find(check, object, problem, fix string) {
	d.findings = append(d.findings, Finding{Check: check, Object: object, Problem: problem, Fix: fix})
}

func (s *session) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "doctor", Short: "Find what is set up wrongly or stuck, and print the fix", Args: cobra.NoArgs, RunE: s.running(s.doctor)}
	s.offerAllNamespaces(cmd)
	s.offerOutput(cmd)
	return cmd
}

func (s *session) doctor(ctx context.Context, _ []string) error {
	v, err := s.load(ctx, s.namespace)
	if err != nil {
		return err
	}
	// Pools are shared, so their limits are summed over every namespace that the user can read.
	everywhere := *v
	if s.namespace != meta.NamespaceAll {
		if list, err := s.client.CoreV1().PersistentVolumeClaims("").List(ctx, meta.ListOptions{}); err == nil {
			everywhere.claims = list.Items
		} else {
			v.miss("the limits of other namespaces' claims", err)
		}
	}
	pods, err := s.client.CoreV1().Pods(s.namespace).List(ctx, meta.ListOptions{FieldSelector: "status.phase=Pending"})
	v.miss("pending pods", err)
	registered, err := s.client.StorageV1().CSINodes().List(ctx, meta.ListOptions{})
	v.miss("which nodes run the driver", err)

	d := &doctor{view: v, driverNamespace: s.driverNamespace, findings: []Finding{}}
	d.checkClasses()
	d.checkNodes(registered.Items)
	d.checkClaims()
	d.checkLimits(everywhere.ours())
	d.checkPods(pods.Items)
	err = show(s, Diagnosis{d.findings, v.unchecked}, func() {
		for _, f := range d.findings {
			s.sayf("%s%s: %s", map[bool]string{true: "advice: "}[f.Advice], f.Object, f.Problem)
			if f.Fix != "" {
				s.sayf("  fix: %s", f.Fix)
			}
		}
		if len(d.findings) == 0 {
			s.sayf("Found nothing wrong.")
		}
		s.noteUnchecked(v)
	})
	if err == nil && slices.ContainsFunc(d.findings, func(f Finding) bool { return !f.Advice }) {
		return ErrFindings
	}
	return err
}

func allowsExpansion(class *storage.StorageClass) bool {
	return class.AllowVolumeExpansion != nil && *class.AllowVolumeExpansion
}

func expansionFix(class *storage.StorageClass) string {
	return "kubectl patch storageclass " + class.Name + ` -p '{"allowVolumeExpansion":true}'`
}

const defaultClassAnnotation = "storageclass.kubernetes.io/is-default-class"

func (d *doctor) checkClasses() {
	var ours []string
	hasDefault := false
	for _, name := range slices.Sorted(maps.Keys(d.classes)) {
		class := d.classes[name]
		if hasDefault = hasDefault || class.Annotations[defaultClassAnnotation] == "true"; class.Provisioner != driver.Name {
			continue
		}
		if ours = append(ours, name); !allowsExpansion(class) {
			d.find("ClassWithoutExpansion", "storageclass/"+name, "its claims cannot grow", expansionFix(class))
		}
		served := func(node string) bool { return !d.answers(node) || d.pool(node, poolOfClass(class)) != nil }
		if len(d.nodes) > 0 && !slices.ContainsFunc(slices.Collect(maps.Keys(d.nodes)), served) {
			d.find("ClassWithoutPool", "storageclass/"+name, fmt.Sprintf("no node has its pool %q", poolOfClass(class)), "add the pool to the chart's values, or correct the class")
		}
	}
	if !hasDefault && len(ours) > 0 {
		waiting := slices.ContainsFunc(d.claims, func(c core.PersistentVolumeClaim) bool {
			return c.Spec.StorageClassName == nil && c.Spec.VolumeName == ""
		})
		d.findings = append(d.findings, Finding{"NoDefaultClass", "cluster", "there is no default storage class, so a claim that names none stays Pending",
			"kubectl annotate storageclass " + ours[0] + " " + defaultClassAnnotation + "=true", !waiting})
	}
}

func (d *doctor) checkNodes(registered []storage.CSINode) {
	if d.nodes == nil {
		return
	}
	expected := map[string]bool{}
	for _, node := range registered {
		if driver.RunsOn(node) {
			expected[node.Name] = true
		}
	}
	for _, pv := range d.pvs {
		if _, ours := autogrow.VolumeID(pv); ours {
			expected[d.nodeOf(pv)] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(expected)) {
		if !d.answers(name) {
			d.find("NodeNotConnected", "node/"+name, "it is not connected, or does not answer, so its volumes cannot be made, grown or deleted",
				fmt.Sprintf("look at `kubectl -n %s get pods -o wide`; if the node is gone for good, run `kubectl headroom retire %s`", d.driverNamespace, name))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(d.nodes)) {
		for _, finding := range d.nodes[name].Findings {
			d.find(string(finding.Reason), "node/"+name, finding.Message, "")
		}
		for _, p := range d.nodes[name].Pools {
			object := fmt.Sprintf("pool %q on node/%s", p.Name, name)
			if trouble := cmp.Or(p.Error, p.Danger, p.Closed); trouble != "" {
				d.find("PoolInTrouble", object, trouble, "")
			} else if p.FreeForNew < 16*size.MiB {
				d.find("PoolFull", object, fmt.Sprintf("it has no room for a new volume, and %s for growth", rough(p.Free)),
					"add space to it, or delete claims; `kubectl headroom orphans` lists volumes that nothing uses")
			}
		}
	}
}

func (d *doctor) checkClaims() {
	for _, c := range d.ours() {
		object := "pvc " + c.String()
		if growth, stuck := d.growth(c); stuck {
			d.find("StuckResize", object, growth, fmt.Sprintf("remove the cause, or take the request back with `kubectl headroom -n %s resize pvc/%s %s`",
				c.Namespace, c.Name, size.Format(autogrow.Capacity(c.PersistentVolumeClaim))))
		}
		if _, err := autogrow.SettingsOf(c.PersistentVolumeClaim, c.class); err != nil {
			d.find("BadAnnotation", object, err.Error(), "")
		}
		if c.stored != nil {
			for _, finding := range c.stored.Findings {
				d.find(string(finding.Reason), object, finding.Message, "")
			}
		} else if c.Status.Phase == core.ClaimBound && d.answers(c.node) {
			d.find("VolumeMissing", object, fmt.Sprintf("node %q does not have its volume", c.node), "see `kubectl headroom orphans`")
		}
	}
}

func (d *doctor) checkLimits(claims []claim) {
	type place struct{ node, pool string }
	allowed := map[place]int64{}
	for _, c := range claims {
		if settings, _ := autogrow.SettingsOf(c.PersistentVolumeClaim, c.class); c.stored != nil && settings.HeldBy(c) == nil {
			allowed[place{c.node, c.stored.Pool}] += max(0, settings.Limit-c.stored.Size)
		}
	}
	for _, at := range slices.SortedFunc(maps.Keys(allowed), func(a, b place) int { return cmp.Or(cmp.Compare(a.node, b.node), cmp.Compare(a.pool, b.pool)) }) {
		if free := d.pool(at.node, at.pool).Free; allowed[at] > free {
			d.find("LimitsAbovePool", fmt.Sprintf("pool %q on node/%s", at.pool, at.node),
				fmt.Sprintf("its claims' limits allow %s of growth, and it has %s", rough(allowed[at]), rough(free)),
				"add space to it, or lower "+autogrow.LimitAnnotation)
		}
	}
}

// checkPods finds a pod that one claim ties to a node on which another cannot be made.
func (d *doctor) checkPods(pods []core.Pod) {
	claims := map[string]claim{}
	for _, c := range d.ours() {
		claims[c.String()] = c
	}
	for _, pod := range pods {
		var (
			anchor  claim
			waiting []claim
		)
		for _, name := range claimsOfPod(&pod) {
			if c, ok := claims[pod.Namespace+"/"+name]; ok && c.Status.Phase == core.ClaimBound {
				anchor = c
			} else if ok && c.class != nil {
				waiting = append(waiting, c)
			}
		}
		if misfits := d.misfits(anchor.node, waiting); len(misfits) > 0 {
			d.find("SplitPod", "pod "+pod.Namespace+"/"+pod.Name,
				fmt.Sprintf("its claim %s ties it to node %q, where %s", anchor.Name, anchor.node, strings.Join(misfits, ", and ")),
				fmt.Sprintf("add space there; or, if %s holds nothing that you need, delete it and the pod so that all are placed afresh", anchor.Name))
		}
	}
}

func (d *doctor) misfits(node string, waiting []claim) (misfits []string) {
	if !d.answers(node) {
		return nil
	}
	taken := map[string]int64{}
	for _, c := range waiting {
		name, request := poolOfClass(c.class), autogrow.Request(c.PersistentVolumeClaim)
		room := max(0, cmp.Or(d.pool(node, name), &router.PoolStatus{}).FreeForNew-taken[name])
		if taken[name] += request; request > room {
			misfits = append(misfits, fmt.Sprintf("%s needs %s and pool %q has %s", c.Name, rough(request), name, rough(room)))
		}
	}
	return misfits
}
