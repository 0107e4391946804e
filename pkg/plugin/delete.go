package plugin

import (
	"context"
	"errors"
	"fmt"
	"time"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/repair"
)

type planner func(*repair.Cluster) (repair.Plan, error)

func (s *session) plan(ctx context.Context, decide planner) (repair.Plan, error) {
	c, err := s.loadAll(ctx)
	if err != nil {
		return nil, err
	}
	return decide(c)
}

// deleteConfirmed shows a plan and asks for a word. It then plans again, and does what is in both.
// It does so with --yes too: one reading can catch a volume between its creation and its PersistentVolume's.
func (s *session) deleteConfirmed(ctx context.Context, word string, decide planner) error {
	shown, err := s.plan(ctx, decide)
	if err != nil {
		return err
	}
	for _, d := range shown {
		s.sayf("%s", d.Summary)
	}
	if shown[0].Destroys() != "" {
		s.notef("This deletes all its data.")
	} else {
		s.notef("This deletes these objects. The owners of the claims then start with empty volumes. No disk is touched.")
	}
	if s.dryRun {
		return nil
	}
	if err := s.confirm(word); err != nil {
		return err
	}
	fresh, err := s.plan(ctx, decide)
	if err != nil {
		return fmt.Errorf("nothing was deleted, after a second look: %w", err)
	}
	confirmed := fresh.Within(shown)
	for _, d := range confirmed {
		if err := s.delete(ctx, d); err != nil {
			return err
		}
	}
	if len(confirmed) < len(fresh) {
		return errors.New("the cluster has changed, and what was not shown was left as it is: run the command again")
	}
	return nil
}

func (s *session) delete(ctx context.Context, d repair.Deletion) (err error) {
	var done string
	switch {
	case d.DisposalPV != nil:
		done, err = "volume deleted", s.destroyVolume(ctx, d.DisposalPV)
	case d.DisposalContent != nil:
		done, err = "snapshot deleted", s.destroySnapshot(ctx, d.DisposalContent)
	case d.Content.Name != "":
		done, err = "volumesnapshotcontent/"+d.Content.Name+" released", s.releaseContent(ctx, d)
	default:
		done, err = "pv/"+d.PV.Name+" released", s.releasePV(ctx, d)
	}
	if err == nil {
		s.sayf("%s", done)
	}
	return err
}

func (s *session) destroyVolume(ctx context.Context, disposal *core.PersistentVolume) error {
	if _, err := s.client.CoreV1().PersistentVolumes().Create(ctx, disposal, meta.CreateOptions{}); err != nil {
		return err
	}
	return s.awaitPVGone(ctx, disposal.Name)
}

// releasePV retains first, so that the data survives if the node should return. The PersistentVolume goes last, so that a second run finds it.
func (s *session) releasePV(ctx context.Context, d repair.Deletion) error {
	if err := s.retain(ctx, d.PV); err != nil {
		return err
	}
	if d.Claim.Name != "" {
		if err := ignoreGone(s.client.CoreV1().PersistentVolumeClaims(d.Claim.Namespace).Delete(ctx, d.Claim.Name, only(d.Claim))); err != nil {
			return err
		}
	}
	for _, pod := range d.Pods {
		options := only(pod)
		if d.Force {
			options.GracePeriodSeconds = new(int64(0))
		}
		if err := ignoreGone(s.client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, options)); err != nil {
			return err
		}
	}
	return s.deletePV(ctx, d.PV)
}

func (s *session) patchPV(ctx context.Context, name string, patch []byte) error {
	_, err := s.client.CoreV1().PersistentVolumes().Patch(ctx, name, types.MergePatchType, patch, meta.PatchOptions{})
	return ignoreNotFound(err)
}

// retain names the UID, which cannot change, so that the patch fails on a later object of the same name.
func (s *session) retain(ctx context.Context, pv repair.Object) error {
	return s.patchPV(ctx, pv.Name, fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`, pv.UID))
}

func withoutFinalizers(object repair.Object) []byte {
	return fmt.Appendf(nil, `{"metadata":{"uid":%q,"finalizers":null}}`, object.UID)
}

// deletePV deletes a retained PersistentVolume without waiting for its claim or its node.
func (s *session) deletePV(ctx context.Context, pv repair.Object) error {
	if err := s.client.CoreV1().PersistentVolumes().Delete(ctx, pv.Name, only(pv)); err != nil {
		return ignoreNotFound(err)
	}
	if err := s.patchPV(ctx, pv.Name, withoutFinalizers(pv)); err != nil {
		return err
	}
	return s.awaitPVGone(ctx, pv.Name)
}

func (s *session) awaitPVGone(ctx context.Context, name string) error {
	return awaitGone(ctx, "pv/"+name, func(ctx context.Context) error {
		_, err := s.client.CoreV1().PersistentVolumes().Get(ctx, name, meta.GetOptions{})
		return err
	})
}

func awaitGone(ctx context.Context, object string, get func(context.Context) error) error {
	err := wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
		err := get(ctx)
		return err != nil, ignoreNotFound(err)
	})
	if err != nil {
		return fmt.Errorf("%s has not gone (%w), and its deletion is still pending: its events say why", object, err)
	}
	return nil
}

// only keeps a deletion from hitting a later object of the same name.
func only(object repair.Object) meta.DeleteOptions {
	return *meta.NewPreconditionDeleteOptions(string(object.UID))
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// ignoreGone also takes a failed precondition to mean that the object has gone.
func ignoreGone(err error) error {
	if apierrors.IsConflict(err) {
		return nil
	}
	return ignoreNotFound(err)
}
