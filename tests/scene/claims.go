package scene

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/headroom-csi/headroom/tests/rig"
)

// Class makes a copy of an installed class, with changes, until the test ends. It returns the copy's name.
func (s *Scene) Class(like, suffix string, changes ...func(*storage.StorageClass)) string {
	s.t.Helper()
	class := rig.Must(Client.StorageV1().StorageClasses().Get(s.Ctx, like, meta.GetOptions{}))(s.t)
	class.ObjectMeta = meta.ObjectMeta{Name: s.Namespace + "-" + like + "-" + suffix}
	for _, change := range changes {
		change(class)
	}
	rig.Must(Client.StorageV1().StorageClasses().Create(s.Ctx, class, meta.CreateOptions{}))(s.t)
	s.t.Cleanup(func() { s.Kubectl("delete", "storageclass", class.Name, "--ignore-not-found") })
	return class.Name
}

// XFS is a change for Class.
func XFS(class *storage.StorageClass) { class.Parameters["csi.storage.k8s.io/fstype"] = "XFS" }

// Immediate is a change for Class.
func Immediate(class *storage.StorageClass) {
	class.VolumeBindingMode = new(storage.VolumeBindingImmediate)
}

// ClaimChange changes a claim before it is made.
type ClaimChange func(*core.PersistentVolumeClaim)

// Block is a ClaimChange.
func Block(claim *core.PersistentVolumeClaim) {
	claim.Spec.VolumeMode = new(core.PersistentVolumeBlock)
}

// Annotated returns a ClaimChange that sets one annotation.
func Annotated(key, value string) ClaimChange {
	return func(claim *core.PersistentVolumeClaim) { meta.SetMetaDataAnnotation(&claim.ObjectMeta, key, value) }
}

// ClaimOf describes a claim.
func ClaimOf(name, class, size string, changes ...ClaimChange) *core.PersistentVolumeClaim {
	claim := &core.PersistentVolumeClaim{ObjectMeta: meta.ObjectMeta{Name: name}, Spec: core.PersistentVolumeClaimSpec{
		StorageClassName: &class, AccessModes: []core.PersistentVolumeAccessMode{core.ReadWriteOnce},
		Resources: core.VolumeResourceRequirements{Requests: core.ResourceList{core.ResourceStorage: resource.MustParse(size)}},
	}}
	for _, change := range changes {
		change(claim)
	}
	return claim
}

// NewClaim makes a claim and returns its name.
func (s *Scene) NewClaim(name, class, size string, changes ...ClaimChange) string {
	s.t.Helper()
	rig.Must(Client.CoreV1().PersistentVolumeClaims(s.Namespace).Create(s.Ctx, ClaimOf(name, class, size, changes...), meta.CreateOptions{}))(s.t)
	return name
}

// Claim reads a claim.
func (s *Scene) Claim(name string) *core.PersistentVolumeClaim {
	s.t.Helper()
	return rig.Must(Client.CoreV1().PersistentVolumeClaims(s.Namespace).Get(s.Ctx, name, meta.GetOptions{}))(s.t)
}

// TryRequest sets a claim's size.
func (s *Scene) TryRequest(name, size string) error {
	patch := fmt.Appendf(nil, `{"spec":{"resources":{"requests":{"storage":%q}}}}`, size)
	_, err := Client.CoreV1().PersistentVolumeClaims(s.Namespace).Patch(s.Ctx, name, types.MergePatchType, patch, meta.PatchOptions{})
	return err
}

// Request sets the size of claims.
func (s *Scene) Request(size string, names ...string) {
	s.t.Helper()
	for _, name := range names {
		require.NoError(s.t, s.TryRequest(name, size))
	}
}

// AwaitCapacity waits until the claims' status has that size and no condition.
func (s *Scene) AwaitCapacity(size string, names ...string) {
	s.t.Helper()
	for _, name := range names {
		s.Eventually(name+" has "+size, func() bool {
			status := s.Claim(name).Status
			return status.Capacity.Storage().Equal(resource.MustParse(size)) && len(status.Conditions) == 0
		})
	}
}

// Grow raises claims and waits for their status.
func (s *Scene) Grow(size string, names ...string) {
	s.t.Helper()
	s.Request(size, names...)
	s.AwaitCapacity(size, names...)
}

// Volume waits until a claim is bound, and returns its volume.
func (s *Scene) Volume(claim string) *core.PersistentVolume {
	s.t.Helper()
	s.Eventually(claim+" is bound", func() bool { return s.Claim(claim).Status.Phase == core.ClaimBound })
	return rig.Must(Client.CoreV1().PersistentVolumes().Get(s.Ctx, s.Claim(claim).Spec.VolumeName, meta.GetOptions{}))(s.t)
}

// NodeOf returns the node that holds a claim's volume.
func (s *Scene) NodeOf(claim string) string {
	s.t.Helper()
	return s.Volume(claim).Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]
}

// Capacity returns the room that is published for a class on a node, or -1.
func (s *Scene) Capacity(class, node string) int64 {
	s.t.Helper()
	for _, one := range rig.Must(Client.StorageV1().CSIStorageCapacities("").List(s.Ctx, meta.ListOptions{}))(s.t).Items {
		if one.StorageClassName == class && slices.Contains(slices.Collect(maps.Values(one.NodeTopology.MatchLabels)), node) {
			return one.Capacity.Value()
		}
	}
	return -1
}

// WatchClaims calls see with each state of each claim, until the test ends.
func (s *Scene) WatchClaims(see func(*core.PersistentVolumeClaim)) {
	s.t.Helper()
	// Without a version, the watch can time out waiting for an etcd that sends no progress.
	watch := rig.Must(Client.CoreV1().PersistentVolumeClaims(s.Namespace).Watch(s.t.Context(), meta.ListOptions{ResourceVersion: "0"}))(s.t)
	var watching sync.WaitGroup
	s.t.Cleanup(watching.Wait)
	watching.Go(func() {
		for event := range watch.ResultChan() {
			if claim, ok := event.Object.(*core.PersistentVolumeClaim); ok {
				see(claim)
			}
		}
		if s.t.Context().Err() == nil {
			s.t.Error("the watch of the claims ended early")
		}
	})
}
