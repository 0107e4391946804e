package scale

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

const (
	nodeCount, volumeCount = 500, 10_000
	// burst is how many claims the sidecars get at once.
	burst     = 1000
	namespace = "default"
)

func BenchmarkCluster(b *testing.B) {
	lab.Run(b, "simulated", 0, func(b *testing.B) {
		w := newWorld(b)
		controller, pin := w.runController(), router.PinFromConfigMap(w.client.CoreV1().ConfigMaps(cluster.Namespace))
		for i := range nodeCount {
			w.addNode(nodeName(i), pin)
		}
		w.awaitServing()
		ids := make([]string, volumeCount)
		w.each(volumeCount, func(i int) (err error) { ids[i], err = w.addClaim(i); return err })

		var restarts bench.Samples
		for range 5 {
			// A node that has just come back dials more slowly the next time.
			time.Sleep(10 * time.Second)
			controller.kill()
			restarts.Time(func() { controller = w.runController(); w.awaitServing() })
		}
		bench.Row("all nodes serving after a controller restart", restarts)
		time.Sleep(10 * time.Second)
		before := rig.Must(w.cluster.OwnRequests())(b)
		require.Positive(b, before)
		time.Sleep(30 * time.Second)
		bench.Row("API requests in 30 idle seconds", rig.Must(w.cluster.OwnRequests())(b)-before)
		w.timeRouting(ids)
		w.timePlugin()
		w.timeSidecars()
		bench.Row("the controller's peak memory", controller.peakMemory())
	})
}

func (w *world) awaitServing() {
	for i := range nodeCount {
		rig.Eventually(w, nodeName(i)+" serves", func() bool {
			answer, err := w.csi.GetCapacity(w.Context(), &csi.GetCapacityRequest{AccessibleTopology: driver.TopologyOf(nodeName(i))})
			return err == nil && answer.GetAvailableCapacity() > 0
		})
	}
}

func claimName(i int) string { return fmt.Sprint("data-", i) }

func claimOn(i int) *core.PersistentVolumeClaim {
	return scene.ClaimOf(claimName(i), "headroom", "1Gi", scene.Block,
		scene.Annotated("volume.kubernetes.io/storage-provisioner", driver.Name), scene.Annotated("volume.kubernetes.io/selected-node", nodeName(i)))
}

// addClaim makes a volume through the controller, and the objects that the provisioner and the controller manager would.
func (w *world) addClaim(i int) (string, error) {
	ctx, claims, claim := w.Context(), w.client.CoreV1().PersistentVolumeClaims(namespace), claimOn(i)
	claim.Spec.VolumeName = fmt.Sprint("pvc-", i)
	made, err := w.csi.CreateVolume(ctx, &csi.CreateVolumeRequest{
		Name: claim.Spec.VolumeName, CapacityRange: &csi.CapacityRange{RequiredBytes: size.GiB}, VolumeCapabilities: []*csi.VolumeCapability{rig.Capability(rig.Block)},
		AccessibilityRequirements: &csi.TopologyRequirement{Requisite: []*csi.Topology{driver.TopologyOf(nodeName(i))}},
	})
	if err == nil {
		claim, err = claims.Create(ctx, claim, meta.CreateOptions{})
	}
	if err != nil {
		return "", err
	}
	claim.Status = core.PersistentVolumeClaimStatus{Phase: core.ClaimBound, Capacity: claim.Spec.Resources.Requests, AccessModes: claim.Spec.AccessModes}
	if _, err := claims.UpdateStatus(ctx, claim, meta.UpdateOptions{}); err != nil {
		return "", err
	}
	onNode := core.NodeSelectorRequirement{Key: driver.TopologyKey, Operator: core.NodeSelectorOpIn, Values: []string{nodeName(i)}}
	_, err = w.client.CoreV1().PersistentVolumes().Create(ctx, &core.PersistentVolume{ObjectMeta: meta.ObjectMeta{Name: claim.Spec.VolumeName}, Spec: core.PersistentVolumeSpec{
		Capacity: claim.Status.Capacity, AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode, StorageClassName: "headroom",
		ClaimRef:               &core.ObjectReference{Namespace: namespace, Name: claim.Name, UID: claim.UID},
		NodeAffinity:           &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{{MatchExpressions: []core.NodeSelectorRequirement{onNode}}}}},
		PersistentVolumeSource: core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: driver.Name, VolumeHandle: made.GetVolume().GetVolumeId()}},
	}}, meta.CreateOptions{})
	return made.GetVolume().GetVolumeId(), err
}

// timeRouting grows random volumes through the controller, by turns with one volume over its own node's socket.
func (w *world) timeRouting(ids []string) {
	server := driver.NewServer("a node")
	csi.RegisterControllerServer(server, w.nodes[0])
	listener := rig.Must(driver.Listen(w.Context(), w.dir+"/node.sock"))(w)
	go func() { _ = driver.Serve(w.Context(), server, listener) }()
	var routed, direct bench.Samples
	grow := func(times *bench.Samples, via csi.ControllerClient, id string) {
		request := &csi.ControllerExpandVolumeRequest{VolumeId: id, CapacityRange: &csi.CapacityRange{RequiredBytes: size.GiB + int64(len(*times))}}
		times.Time(func() { rig.Must(via.ControllerExpandVolume(w.Context(), request))(w) })
	}
	node, random := w.dial("node.sock"), rand.New(rand.NewPCG(7, 1))
	for range 10_000 {
		grow(&routed, w.csi, ids[random.IntN(len(ids))])
		grow(&direct, node, ids[0])
	}
	for _, q := range []float64{0.5, 0.99} {
		bench.Row(fmt.Sprintf("routing added to a call, percentile %.0f", 100*q), fmt.Sprintf("%.2f ms", routed.Quantile(q)-direct.Quantile(0.5)))
	}
}

// timeBurst times from the first of many changes until a watch has shown that many distinct objects as done.
func (w *world) timeBurst(what string, changes watch.Interface, done func(watch.Event) bool, change func(i int) error) {
	defer changes.Stop()
	var watching sync.WaitGroup
	seen, start := map[types.UID]bool{}, time.Now()
	defer time.AfterFunc(5*time.Minute, changes.Stop).Stop()
	watching.Go(func() {
		for event := range changes.ResultChan() {
			if object, ok := event.Object.(meta.Object); ok && done(event) {
				seen[object.GetUID()] = true
			}
			if len(seen) == burst {
				return
			}
		}
	})
	w.each(burst, change)
	watching.Wait()
	require.Len(w, seen, burst)
	bench.Row(fmt.Sprint(burst, " ", what, " at once"), time.Since(start).Round(100*time.Millisecond))
}

func (w *world) timeSidecars() {
	ctx, claims, volumes := w.Context(), w.client.CoreV1().PersistentVolumeClaims(namespace), w.client.CoreV1().PersistentVolumes()
	start := time.Now()
	provisioner, resizer := w.runSidecar("provisioner", "--capacity-ownerref-level=-1"), w.runSidecar("resizer")
	rig.Eventually(w, "every node's capacity is published", func() bool {
		time.Sleep(500 * time.Millisecond)
		return len(rig.Must(w.client.StorageV1().CSIStorageCapacities("").List(ctx, meta.ListOptions{ResourceVersion: "0"}))(w).Items) == nodeCount
	})
	bench.Row("every node's capacity published", time.Since(start).Round(time.Second))
	time.Sleep(20 * time.Second)

	fromNow := meta.ListOptions{ResourceVersion: rig.Must(claims.List(ctx, meta.ListOptions{Limit: 1}))(w).ResourceVersion}
	w.timeBurst("claims raised", rig.Must(claims.Watch(ctx, fromNow))(w), func(event watch.Event) bool {
		claim, _ := event.Object.(*core.PersistentVolumeClaim)
		return claim.Status.Capacity.Storage().Equal(resource.MustParse("2Gi"))
	}, func(i int) error {
		_, err := claims.Patch(ctx, claimName(i), types.MergePatchType, []byte(`{"spec":{"resources":{"requests":{"storage":"2Gi"}}}}`), meta.PatchOptions{})
		return err
	})
	fromNow.ResourceVersion = rig.Must(volumes.List(ctx, meta.ListOptions{Limit: 1}))(w).ResourceVersion
	w.timeBurst("claims provisioned", rig.Must(volumes.Watch(ctx, fromNow))(w), func(event watch.Event) bool { return event.Type == watch.Added }, func(i int) error {
		_, err := claims.Create(ctx, claimOn(volumeCount+i), meta.CreateOptions{})
		return err
	})
	bench.Row("the provisioner's peak memory", provisioner.peakMemory())
	bench.Row("the resizer's peak memory", resizer.peakMemory())
}
