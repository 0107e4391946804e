package claims

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// These tests play the node and the resizer, to make what a real cluster does only by chance.

const gib = size.GiB

var id = volume.ID{Node: volume.NodeHash("a"), Pool: strings.Repeat("p", 32), Key: volume.KeyOf("data")}

type stage struct {
	*testing.T
	*Keeper
	api *fake.Clientset
}

func storageOf(bytes int64) core.ResourceList {
	return core.ResourceList{core.ResourceStorage: *resource.NewQuantity(bytes, resource.BinarySI)}
}

// play runs a keeper for one bound claim of 1Gi with a limit of 10Gi.
func play(t *testing.T, script func(stage)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		claim := &core.PersistentVolumeClaim{
			ObjectMeta: meta.ObjectMeta{Namespace: "shop", Name: "data", Annotations: map[string]string{autogrow.LimitAnnotation: "10Gi"}},
			Spec:       core.PersistentVolumeClaimSpec{VolumeName: "pv", Resources: core.VolumeResourceRequirements{Requests: storageOf(gib)}},
			Status:     core.PersistentVolumeClaimStatus{Phase: core.ClaimBound, Capacity: storageOf(gib)},
		}
		pv := &core.PersistentVolume{ObjectMeta: meta.ObjectMeta{Name: "pv"}}
		pv.Spec.CSI = &core.CSIPersistentVolumeSource{Driver: driver.Name, VolumeHandle: id.String()}
		api := fake.NewSimpleClientset(claim, pv)
		keeper, err := New(api.CoreV1(), api.StorageV1())
		require.NoError(t, err)
		go keeper.Run(t.Context())
		time.Sleep(time.Second)
		script(stage{t, keeper, api})
	})
}

func (s stage) claim() *core.PersistentVolumeClaim {
	synctest.Wait()
	claim, err := s.api.CoreV1().PersistentVolumeClaims("shop").Get(s.Context(), "data", meta.GetOptions{})
	require.NoError(s, err)
	return claim
}

func (s stage) update(change func(*core.PersistentVolumeClaim)) {
	claim := s.claim()
	change(claim)
	_, err := s.api.CoreV1().PersistentVolumeClaims("shop").Update(s.Context(), claim, meta.UpdateOptions{})
	require.NoError(s, err)
}

// need reports from a node, and returns the claim's request afterwards.
func (s stage) need(node string, present, want int64) int64 {
	s.accept(volume.NodeHash(node), &router.Report{ID: id.String(), Need: &router.Need{Size: present, Want: want, Most: size.Max}})
	return autogrow.Request(s.claim())
}

func refuse(claim *core.PersistentVolumeClaim) {
	claim.Status.AllocatedResources = claim.Spec.Resources.Requests
	claim.Status.AllocatedResourceStatuses = map[core.ResourceName]core.ClaimResourceStatus{core.ResourceStorage: core.PersistentVolumeClaimControllerResizeInfeasible}
}

func TestOnlyTheHoldingNodeIsHeardAndOnlyUpToTheLimit(t *testing.T) {
	play(t, func(s stage) {
		require.Equal(s, gib, s.need("b", gib, 2*gib))
		require.Equal(s, 2*gib, s.need("a", gib, 2*gib))
		require.Equal(s, 2*gib, s.need("a", gib, 3*gib), "that report is from before the growth")
		require.Equal(s, 10*gib, s.need("a", 2*gib, size.TiB))
		require.Equal(s, 10*gib, s.need("a", 10*gib, size.TiB))
	})
}

func TestOnlyOurOwnRefusedRequestIsLowered(t *testing.T) {
	play(t, func(s stage) {
		require.Equal(s, 5*gib, s.need("a", gib, 5*gib))
		s.update(refuse)
		require.Equal(s, gib+size.MiB, autogrow.Request(s.claim()))
		require.Equal(s, 3*gib, s.need("a", gib+size.MiB, 5*gib), "the next try is half the step")

		s.update(func(claim *core.PersistentVolumeClaim) {
			claim.Spec.Resources.Requests = storageOf(7 * gib)
			refuse(claim)
		})
		time.Sleep(time.Minute)
		require.Equal(s, 7*gib, autogrow.Request(s.claim()))
	})
}

func TestOverlookedRequestIsNudgedOnceAndLeavesNoMark(t *testing.T) {
	play(t, func(s stage) {
		patches := func() (count int) {
			time.Sleep(time.Minute)
			for _, action := range s.api.Actions() {
				if _, ok := action.(clienttesting.PatchAction); ok {
					count++
				}
			}
			return count
		}
		s.update(func(claim *core.PersistentVolumeClaim) {
			claim.Spec.Resources.Requests, claim.Status.AllocatedResources = storageOf(2*gib), storageOf(2*gib)
		})
		require.Zero(s, patches(), "the resizer has taken it up")

		s.update(func(claim *core.PersistentVolumeClaim) { claim.Spec.Resources.Requests = storageOf(3 * gib) })
		require.Equal(s, 2, patches())
		require.Len(s, s.claim().Annotations, 1)
	})
}
