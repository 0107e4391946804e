package plugin

import (
	"context"
	"encoding/json"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/headroom-csi/headroom/pkg/repair"
)

var (
	snapshotAPI      = schema.GroupVersion{Group: "snapshot.storage.k8s.io", Version: "v1"}
	contentResource  = snapshotAPI.WithResource("volumesnapshotcontents")
	snapshotResource = snapshotAPI.WithResource("volumesnapshots")
)

func (s *session) listContents(ctx context.Context) ([]repair.SnapshotContent, error) {
	list, err := s.dynamic.Resource(contentResource).List(ctx, meta.ListOptions{})
	if err != nil {
		return nil, err
	}
	contents := make([]repair.SnapshotContent, len(list.Items))
	for i, item := range list.Items {
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(item.Object, &contents[i]); err != nil {
			return nil, fmt.Errorf("%s: %w", item.GetName(), err)
		}
	}
	return contents, nil
}

func (s *session) createContent(ctx context.Context, content *repair.SnapshotContent) (*unstructured.Unstructured, error) {
	text, err := json.Marshal(content)
	if err != nil {
		return nil, err
	}
	var object unstructured.Unstructured
	if err := object.UnmarshalJSON(text); err != nil {
		return nil, err
	}
	return s.dynamic.Resource(contentResource).Create(ctx, &object, meta.CreateOptions{})
}

// setHandle changes the status, since the spec's source cannot change and restores and deletions go by the status.
func (s *session) setHandle(ctx context.Context, content repair.Object, handle string) error {
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"status":{"snapshotHandle":%q}}`, content.UID, handle)
	_, err := s.dynamic.Resource(contentResource).Patch(ctx, content.Name, types.MergePatchType, patch, meta.PatchOptions{}, "status")
	return err
}

func (s *session) patchContent(ctx context.Context, name string, patch []byte) error {
	_, err := s.dynamic.Resource(contentResource).Patch(ctx, name, types.MergePatchType, patch, meta.PatchOptions{})
	return ignoreNotFound(err)
}

// releaseContent goes in the same order as releasePV, for the same reasons.
func (s *session) releaseContent(ctx context.Context, d repair.Deletion) error {
	if err := s.patchContent(ctx, d.Content.Name, fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":{"deletionPolicy":"Retain"}}`, d.Content.UID)); err != nil {
		return err
	}
	if snapshot := d.VolumeSnapshot; snapshot.Name != "" {
		if err := ignoreGone(s.dynamic.Resource(snapshotResource).Namespace(snapshot.Namespace).Delete(ctx, snapshot.Name, only(snapshot))); err != nil {
			return err
		}
	}
	if err := s.dynamic.Resource(contentResource).Delete(ctx, d.Content.Name, only(d.Content)); err != nil {
		return ignoreNotFound(err)
	}
	return s.patchContent(ctx, d.Content.Name, withoutFinalizers(d.Content))
}

// destroySnapshot can start at any point of an earlier run.
func (s *session) destroySnapshot(ctx context.Context, disposal *repair.SnapshotContent) error {
	contents := s.dynamic.Resource(contentResource)
	made, err := s.createContent(ctx, disposal)
	if apierrors.IsAlreadyExists(err) {
		made, err = contents.Get(ctx, disposal.Name, meta.GetOptions{})
	}
	if err != nil {
		return err
	}
	// The snapshotter deletes nothing for an object that has no handle in its status.
	content := repair.Object{Name: disposal.Name, UID: made.GetUID()}
	if err := s.setHandle(ctx, content, disposal.Spec.Source.SnapshotHandle); err != nil {
		return err
	}
	if err := ignoreNotFound(contents.Delete(ctx, content.Name, only(content))); err != nil {
		return err
	}
	return awaitGone(ctx, "volumesnapshotcontent/"+content.Name, func(ctx context.Context) error {
		_, err := contents.Get(ctx, content.Name, meta.GetOptions{})
		return err
	})
}
