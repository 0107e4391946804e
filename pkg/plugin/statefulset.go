package plugin

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"time"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/size"
)

// A claim template cannot change, so the StatefulSet is deleted without its pods and made again.
// Meanwhile a stand-in holds its definition. That is a StatefulSet too, with no replicas, so
// that only those who may make StatefulSets can decide what a later run of this command makes.
const planAnnotation = driver.Name + "/resize"

// plan is what the stand-in holds.
type plan struct {
	// Wish is as it was typed, so that running "+5Gi" again finishes the job and does not add more.
	Wish     string `json:"wish"`
	Template string `json:"template"`
	Size     int64  `json:"size"`
	// Definition is not typed, so that fields newer than this program survive.
	Definition *unstructured.Unstructured `json:"definition"`
}

type setResize struct {
	*resize
	sets          dynamic.ResourceInterface
	name, standIn string
}

func (r *resize) statefulSet(ctx context.Context, name string, wish wish) error {
	s := setResize{r, r.dynamic.Resource(apps.SchemeGroupVersion.WithResource("statefulsets")).Namespace(r.namespace), name,
		fmt.Sprintf("%.30s-resize-%.4x", regexp.MustCompile(`\W`).ReplaceAllString(name, "-"), sha256.Sum256([]byte(name)))}
	earlier, err := s.readPlan(ctx)
	if err != nil {
		return err
	}
	if earlier != nil {
		if r.notef("Finishing an interrupted resize of statefulset/%s to %s.", name, size.Format(earlier.Size)); r.dryRun {
			return nil
		}
		if err := s.carryOut(ctx, earlier); err != nil || earlier.Wish == wish.text && (r.template == "" || r.template == earlier.Template) {
			return err
		}
	}
	next, err := s.makePlan(ctx, wish)
	if err != nil || next == nil {
		return err
	}
	return s.carryOut(ctx, next)
}

func (s setResize) readPlan(ctx context.Context) (*plan, error) {
	standIn, err := s.sets.Get(ctx, s.standIn, meta.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	var p plan
	if err == nil {
		err = json.Unmarshal([]byte(standIn.GetAnnotations()[planAnnotation]), &p)
	}
	if err != nil || p.Definition == nil {
		return nil, fmt.Errorf("cannot read statefulset/%s, which an earlier resize left: %w", s.standIn, err)
	}
	return &p, nil
}

func typed(object *unstructured.Unstructured) (set apps.StatefulSet, err error) {
	err = runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &set)
	return set, err
}

func templateIndex(set apps.StatefulSet, name string) (int, error) {
	templates := set.Spec.VolumeClaimTemplates
	if index := slices.IndexFunc(templates, func(t core.PersistentVolumeClaim) bool { return t.Name == name || name == "" && len(templates) == 1 }); index >= 0 {
		return index, nil
	}
	return 0, fmt.Errorf("statefulset/%s has the claim templates %q: name one with --template", set.Name, namesOf("", templates))
}

// claimsOf includes those of replicas that were scaled away, since they may come back.
func (s setResize) claimsOf(cluster *repair.Cluster, template string) (claims []repair.Claim) {
	pattern := regexp.MustCompile("^" + regexp.QuoteMeta(template+"-"+s.name+"-") + "[0-9]+$")
	for i := range cluster.Claims {
		if pattern.MatchString(cluster.Claims[i].Name) && cluster.Claims[i].DeletionTimestamp == nil {
			claims = append(claims, cluster.Describe(&cluster.Claims[i]))
		}
	}
	return claims
}

func below(claims []repair.Claim, bytes int64) []repair.Claim {
	return slices.DeleteFunc(claims, func(c repair.Claim) bool { return autogrow.Capacity(c.PersistentVolumeClaim) >= bytes })
}

// makePlan checks everything and stores the plan. It returns nil if nothing is left to do.
func (s setResize) makePlan(ctx context.Context, wish wish) (*plan, error) {
	object, err := s.sets.Get(ctx, s.name, meta.GetOptions{})
	if err != nil {
		return nil, err
	}
	set, err := typed(object)
	if err != nil {
		return nil, err
	}
	index, err := templateIndex(set, s.template)
	if err != nil {
		return nil, err
	}
	cluster, err := s.load(ctx)
	if err != nil {
		return nil, err
	}
	template := &set.Spec.VolumeClaimTemplates[index]
	claims, largest := s.claimsOf(cluster, template.Name), autogrow.Request(template)
	for _, c := range claims {
		largest = max(largest, autogrow.Capacity(c.PersistentVolumeClaim))
	}
	p := &plan{Wish: wish.text, Template: template.Name, Size: wish.from(largest), Definition: object}
	claims = below(claims, p.Size)
	switch {
	case p.Size < autogrow.Request(template):
		return nil, fmt.Errorf("its template has %s, and volumes never shrink", size.Format(autogrow.Request(template)))
	case set.DeletionTimestamp != nil:
		return nil, errors.New("it is being deleted")
	case set.Spec.UpdateStrategy.Type != apps.OnDeleteStatefulSetStrategyType && set.Status.CurrentRevision != set.Status.UpdateRevision:
		return nil, errors.New("it is in the middle of a rollout, whose progress would be lost: finish that first")
	}
	if err := s.check(ctx, cluster, claims, p.Size); err != nil {
		return nil, err
	}
	s.warnOfOwner(&set)
	if s.dryRun {
		defer s.sayf("statefulset/%s: template %s would have %s (dry run)", s.name, p.Template, size.Format(p.Size))
		return nil, s.raise(ctx, claims, p.Size)
	}
	return p, s.store(ctx, p, set)
}

func (s setResize) warnOfOwner(set *apps.StatefulSet) {
	if owner := autogrow.OwnerOf(set); owner != nil {
		s.notef("Warning: %s manages statefulset/%s. Raise %s too, or it %s.", owner.Name, s.name, owner.Raise, owner.Harm)
	} else if operator := meta.GetControllerOf(set); operator != nil {
		s.notef("Warning: %s %q owns statefulset/%s. Raise the size there too, or its operator may put the old template back.", operator.Kind, operator.Name, s.name)
	}
}

// store writes the plan into the stand-in.
func (s setResize) store(ctx context.Context, p *plan, set apps.StatefulSet) error {
	p.Definition.SetManagedFields(nil)
	text, err := json.Marshal(p)
	if err != nil {
		return err
	}
	labels := map[string]string{planAnnotation: s.standIn}
	standIn := &apps.StatefulSet{
		ObjectMeta: meta.ObjectMeta{Name: s.standIn, Annotations: map[string]string{planAnnotation: string(text)}},
		Spec: apps.StatefulSetSpec{
			Replicas: new(int32(0)), Selector: &meta.LabelSelector{MatchLabels: labels},
			// The real pod spec satisfies whatever admission rules the original did.
			Template:             core.PodTemplateSpec{ObjectMeta: meta.ObjectMeta{Labels: labels}, Spec: set.Spec.Template.Spec},
			VolumeClaimTemplates: set.Spec.VolumeClaimTemplates,
		},
	}
	sets := s.client.AppsV1().StatefulSets(s.namespace)
	if _, err = sets.Update(ctx, standIn, meta.UpdateOptions{}); apierrors.IsNotFound(err) {
		_, err = sets.Create(ctx, standIn, meta.CreateOptions{})
	}
	return err
}

// carryOut can start at any point of an earlier run.
func (s setResize) carryOut(ctx context.Context, p *plan) error {
	// An interrupted run may have left no StatefulSet, and nothing is more urgent than that.
	if err := s.restore(ctx, p); err != nil {
		return err
	}
	if err := s.raiseAll(ctx, p); err != nil {
		if ctx.Err() != nil {
			return err
		}
		// The StatefulSet is in place, and a plan that cannot be met must not block the next.
		return errors.Join(err, s.sets.Delete(ctx, s.standIn, meta.DeleteOptions{}))
	}
	// From here on, Ctrl-C would only leave the pods without their StatefulSet.
	ctx = context.WithoutCancel(ctx)
	if err := retry.RetryOnConflict(retry.DefaultBackoff, func() error { return s.replace(ctx, p) }); err != nil {
		return fmt.Errorf("%w; run the same command again to finish", err)
	}
	// A replica that was added meanwhile came from the old template.
	if err := errors.Join(s.raiseAll(ctx, p), s.sets.Delete(ctx, s.standIn, meta.DeleteOptions{})); err != nil {
		return err
	}
	s.sayf("statefulset/%s: template %s has %s", s.name, p.Template, size.Format(p.Size))
	return nil
}

func (s setResize) raiseAll(ctx context.Context, p *plan) error {
	list, err := s.client.CoreV1().PersistentVolumeClaims(s.namespace).List(ctx, meta.ListOptions{})
	if err != nil {
		return err
	}
	return s.raise(ctx, below(s.claimsOf(repair.Index(repair.State{Claims: list.Items}), p.Template), p.Size), p.Size)
}

// replace deletes the StatefulSet and makes it again, unless its template is right.
func (s setResize) replace(ctx context.Context, p *plan) (err error) {
	if p.Definition, err = s.sets.Get(ctx, s.name, meta.GetOptions{}); err != nil {
		return err
	}
	set, err := typed(p.Definition)
	if err != nil {
		return err
	}
	index, err := templateIndex(set, p.Template)
	if err != nil || autogrow.Request(&set.Spec.VolumeClaimTemplates[index]) >= p.Size {
		return err
	}
	// Admission comes before the name's check, so "already exists" means that all else would be accepted.
	if err := s.create(ctx, p, meta.DryRunAll); !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("the StatefulSet could not be made again, so it was left as it is: %w", err)
	}
	if err := s.store(ctx, p, set); err != nil {
		return err
	}
	err = s.sets.Delete(ctx, s.name, meta.DeleteOptions{
		PropagationPolicy: new(meta.DeletePropagationOrphan), Preconditions: &meta.Preconditions{UID: &set.UID, ResourceVersion: &set.ResourceVersion},
	})
	if err != nil {
		return err
	}
	return s.restore(ctx, p)
}

// restore makes the StatefulSet from the plan if it is gone or going.
func (s setResize) restore(ctx context.Context, p *plan) error {
	return wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, s.timeout, true, func(ctx context.Context) (bool, error) {
		present, err := s.sets.Get(ctx, s.name, meta.GetOptions{})
		if !apierrors.IsNotFound(err) {
			return err == nil && present.GetDeletionTimestamp() == nil, err
		}
		if err := s.create(ctx, p); !apierrors.IsAlreadyExists(err) {
			return true, err
		}
		// Its operator was quicker.
		return true, nil
	})
}

func (s setResize) create(ctx context.Context, p *plan, dryRun ...string) error {
	object := p.Definition.DeepCopy()
	for _, field := range []string{"uid", "resourceVersion", "creationTimestamp", "generation", "managedFields"} {
		unstructured.RemoveNestedField(object.Object, "metadata", field)
	}
	unstructured.RemoveNestedField(object.Object, "status")
	templates, _, err := unstructured.NestedSlice(object.Object, "spec", "volumeClaimTemplates")
	for _, template := range templates {
		fields, _ := template.(map[string]any)
		if name, _, _ := unstructured.NestedString(fields, "metadata", "name"); name == p.Template {
			err = errors.Join(err, unstructured.SetNestedField(fields, size.Format(p.Size), "spec", "resources", "requests", "storage"))
		}
	}
	if err := errors.Join(err, unstructured.SetNestedSlice(object.Object, templates, "spec", "volumeClaimTemplates")); err != nil {
		return err
	}
	_, err = s.sets.Create(ctx, object, meta.CreateOptions{DryRun: dryRun})
	return err
}
