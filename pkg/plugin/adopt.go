package plugin

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/repair"
)

func (s *session) adoptCommand() *cobra.Command {
	var request repair.AdoptRequest
	cmd := &cobra.Command{
		Use: "adopt NODE [VOLUME | SNAPSHOT ...]", Short: "Make the objects for volumes and snapshots that came back under another node name, or in a new cluster",
		Args: cobra.MinimumNArgs(1), ValidArgsFunction: s.completingNodes(),
		RunE: s.running(func(ctx context.Context, args []string) error {
			request.Node, request.Names = args[0], args[1:]
			return s.adopt(ctx, request)
		}),
	}
	cmd.Flags().StringVar(&request.Class, "class", "", "the class of new PersistentVolumes (default: the claim's, or the one class of the volume's pool)")
	cmd.Flags().StringVar(&request.Claim, "claim", "", "NAMESPACE/NAME of the claim that gets the one volume (default: the claim that last had it)")
	s.offerDryRun(cmd)
	return cmd
}

func (s *session) planAdoption(ctx context.Context, request repair.AdoptRequest) (repair.Adoption, error) {
	c, err := s.loadAll(ctx)
	if err != nil {
		return repair.Adoption{}, err
	}
	return c.Adopt(request)
}

func (s *session) adopt(ctx context.Context, request repair.AdoptRequest) error {
	first, err := s.planAdoption(ctx, request)
	if err != nil {
		return err
	}
	plan, err := s.planAdoption(ctx, request)
	if err != nil {
		return err
	}
	plan = plan.Within(first)
	for _, note := range plan.Notes {
		s.notef("Warning: %s.", note)
	}
	for _, step := range plan.Volumes {
		pv, claim := step.PV, "any claim"
		if err := s.adoptVolume(ctx, step); err != nil {
			return fmt.Errorf("pv/%s: %w; run the same command again to finish", pv.Name, err)
		}
		if ref := pv.Spec.ClaimRef; ref != nil {
			claim = ref.Namespace + "/" + ref.Name
		}
		s.sayf("pv/%s: %s of class %q for %s%s", pv.Name, pv.Spec.Capacity.Storage(), pv.Spec.StorageClassName, claim, s.dryRunSuffix())
	}
	for _, step := range plan.Snapshots {
		if err := s.adoptSnapshot(ctx, step); err != nil {
			return fmt.Errorf("volumesnapshotcontent/%s: %w; run the same command again to finish", step.Content.Name, err)
		}
		ref := step.Content.Spec.VolumeSnapshotRef
		s.sayf("volumesnapshotcontent/%s: for %s/%s%s", step.Content.Name, ref.Namespace, ref.Name, s.dryRunSuffix())
	}
	return nil
}

func (s *session) adoptSnapshot(ctx context.Context, step repair.SnapshotAdoption) (err error) {
	switch content := step.Content; {
	case s.dryRun:
	case content.UID != "":
		err = s.setHandle(ctx, repair.Object{Name: content.Name, UID: content.UID}, step.Handle)
	default:
		_, err = s.createContent(ctx, content)
	}
	return err
}

func (s *session) adoptVolume(ctx context.Context, step repair.VolumeAdoption) (err error) {
	switch pvs := s.client.CoreV1().PersistentVolumes(); {
	case s.dryRun:
	case step.Rebind:
		_, err = pvs.Update(ctx, step.PV, meta.UpdateOptions{})
	case step.StandIn != nil:
		err = s.replacePV(ctx, step)
	default:
		_, err = pvs.Create(ctx, step.PV, meta.CreateOptions{})
	}
	return err
}

// replacePV saves the definition before it changes anything, even the policy.
func (s *session) replacePV(ctx context.Context, step repair.VolumeAdoption) error {
	pvs := s.client.CoreV1().PersistentVolumes()
	standIn, err := pvs.Create(ctx, step.StandIn, meta.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		standIn, err = pvs.Get(ctx, step.StandIn.Name, meta.GetOptions{})
	}
	if err != nil {
		return err
	}
	if step.Old.Name != "" {
		if err := s.retain(ctx, step.Old); err != nil {
			return err
		}
		if err := s.deletePV(ctx, step.Old); err != nil {
			return err
		}
	}
	if !step.Made {
		if _, err := pvs.Create(ctx, step.PV, meta.CreateOptions{}); err != nil {
			return err
		}
	}
	if err := s.touchClaim(ctx, step.PV.Spec.ClaimRef); err != nil {
		return err
	}
	return s.deletePV(ctx, repair.Object{Name: standIn.Name, UID: standIn.UID})
}

// touchClaim has Kubernetes look at a claim now, which would otherwise stay Lost until its next resync. The controller removes the mark.
func (s *session) touchClaim(ctx context.Context, ref *core.ObjectReference) error {
	if ref == nil {
		return nil
	}
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:""}}}`, autogrow.NudgeAnnotation)
	_, err := s.client.CoreV1().PersistentVolumeClaims(ref.Namespace).Patch(ctx, ref.Name, types.MergePatchType, patch, meta.PatchOptions{})
	return ignoreNotFound(err)
}
