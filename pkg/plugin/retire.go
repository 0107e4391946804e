package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

func (s *session) completingNodes() cobra.CompletionFunc {
	return s.completing(func(ctx context.Context) ([]string, error) {
		list, err := s.client.CoreV1().Nodes().List(ctx, meta.ListOptions{})
		return namesOf("", list.Items), err
	})
}

func (s *session) retireCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "retire NODE", Short: "Release the claims of a node that is dead or was reimaged, so that their owners rebuild them",
		Args: cobra.ExactArgs(1), ValidArgsFunction: s.completingNodes(),
		RunE: s.running(func(ctx context.Context, args []string) error {
			v, err := s.loadAll(ctx)
			if err != nil {
				return err
			}
			lost := slices.DeleteFunc(v.orphans().PersistentVolumes, func(p StrandedPV) bool { return p.Node != args[0] })
			if len(lost) == 0 {
				return fmt.Errorf("node %q has no volume that is out of reach, so there is nothing to retire", args[0])
			}
			return s.release(ctx, v, lost, args[0])
		}),
	}
	s.offerYes(cmd)
	s.offerDryRun(cmd)
	return cmd
}

// release removes PersistentVolumes whose data is out of reach, with their claims and the pods that wait on those.
func (s *session) release(ctx context.Context, v *view, lost []StrandedPV, word string) error {
	for _, one := range lost {
		if err := s.checkOutOfReach(ctx, v, one); err != nil {
			return fmt.Errorf("pv/%s: %w", one.Name, err)
		}
		s.sayf("pv/%s, claim %s: %s", one.Name, cmp.Or(one.Claim, "none"), one.Reason)
	}
	s.notef("This deletes these PersistentVolumes, their claims and the pods that use them. Their owners then start with empty volumes. No disk is touched.")
	if s.dryRun {
		return nil
	}
	if err := s.confirm(word); err != nil {
		return err
	}
	for _, one := range lost {
		// Retain comes first, so that the data survives if the node should return. The PersistentVolume goes last, so that a second run finds it.
		if err := s.retain(ctx, one.Name); err != nil {
			return err
		}
		if err := s.deleteClaim(ctx, one.pv.Spec.ClaimRef, !v.answers(one.Node)); err != nil {
			return err
		}
		if err := s.forget(ctx, one.Name); err != nil {
			return err
		}
		s.sayf("pv/%s released", one.Name)
	}
	return nil
}

func (s *session) checkOutOfReach(ctx context.Context, v *view, one StrandedPV) error {
	if one.moved != nil {
		return fmt.Errorf("its data is reachable: %s", one.Reason)
	}
	if v.answers(one.Node) {
		return nil
	}
	node, err := s.client.CoreV1().Nodes().Get(ctx, one.Node, meta.GetOptions{})
	if slices.ContainsFunc(node.Status.Conditions, func(c core.NodeCondition) bool { return c.Type == core.NodeReady && c.Status == core.ConditionTrue }) {
		return fmt.Errorf("node %q is Ready, so its data is probably reachable and only the driver is not: see `kubectl headroom doctor`", one.Node)
	}
	return ignoreNotFound(err)
}

func (s *session) patchPV(ctx context.Context, name, patch string) error {
	_, err := s.client.CoreV1().PersistentVolumes().Patch(ctx, name, types.MergePatchType, []byte(patch), meta.PatchOptions{})
	return ignoreNotFound(err)
}

func (s *session) retain(ctx context.Context, pv string) error {
	return s.patchPV(ctx, pv, `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
}

// forget deletes a retained PersistentVolume without waiting for its claim or its node.
func (s *session) forget(ctx context.Context, pv string) error {
	if err := s.client.CoreV1().PersistentVolumes().Delete(ctx, pv, meta.DeleteOptions{}); err != nil {
		return ignoreNotFound(err)
	}
	return cmp.Or(s.patchPV(ctx, pv, `{"metadata":{"finalizers":null}}`), s.awaitGone(ctx, pv))
}

func (s *session) deleteClaim(ctx context.Context, ref *core.ObjectReference, nodeIsDead bool) error {
	if ref == nil {
		return nil
	}
	claims := s.client.CoreV1().PersistentVolumeClaims(ref.Namespace)
	// A claim of the same name may be a new one, on a healthy volume.
	pvc, err := claims.Get(ctx, ref.Name, meta.GetOptions{})
	if err != nil || pvc.UID != ref.UID {
		return ignoreNotFound(err)
	}
	if err := claims.Delete(ctx, ref.Name, *meta.NewPreconditionDeleteOptions(string(ref.UID))); err != nil {
		return ignoreNotFound(err)
	}
	pods, err := s.client.CoreV1().Pods(ref.Namespace).List(ctx, meta.ListOptions{})
	for _, pod := range pods.Items {
		if !slices.Contains(claimsOfPod(&pod), ref.Name) {
			continue
		}
		options := meta.NewPreconditionDeleteOptions(string(pod.UID))
		if nodeIsDead {
			// No kubelet is left to confirm that the pod has ended.
			options.GracePeriodSeconds = new(int64(0))
		}
		err = cmp.Or(err, ignoreNotFound(s.client.CoreV1().Pods(ref.Namespace).Delete(ctx, pod.Name, *options)))
	}
	return err
}

func claimsOfPod(pod *core.Pod) (names []string) {
	for _, one := range pod.Spec.Volumes {
		if one.PersistentVolumeClaim != nil {
			names = append(names, one.PersistentVolumeClaim.ClaimName)
		} else if one.Ephemeral != nil {
			names = append(names, pod.Name+"-"+one.Name)
		}
	}
	return names
}
