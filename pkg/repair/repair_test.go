package repair_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/repair/repairtest"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

type world = repairtest.World

var poolB = []string{repairtest.PoolID("b")}

// shop has the claim "data" on node b. Its controller runs on node a.
func shop() *world {
	w := repairtest.New("a", "b")
	w.Claim("b", "data")
	return w
}

func errorOf[T any](_ T, err error) error { return err }

func findings(w *world, check string) (text string) {
	for _, f := range w.Cluster().Diagnose("").Findings {
		if f.Check == check {
			text += f.Object + ": " + f.Problem + "; " + f.Fix + "\n"
		}
	}
	return text
}

func TestNothingOverridesTheseRefusals(t *testing.T) {
	for phrase, change := range map[string]func(*world){
		"nothing to retire":          func(*world) {},
		"running pod shop/data-user": func(w *world) { w.Pod("b", "data", core.PodRunning); w.DropPools("b") },
		"has it mounted": func(w *world) {
			w.Pod("b", "data", core.PodPending)
			w.Pods[0].Status.InitContainerStatuses = []core.ContainerStatus{{State: core.ContainerState{Running: &core.ContainerStateRunning{}}}}
			w.Storage("b").Volumes = nil
		},
		"has not opened": func(w *world) {
			w.DropPools("b")
			w.Storage("b").Pools = []router.PoolStatus{{Name: "slow", Error: "it has not finished opening"}}
		},
		"is Ready":              func(w *world) { w.Disconnect("b") },
		"its data is reachable": func(w *world) { w.MoveDisks("b", "a"); w.Kill("b") },
		"connected, and does not answer": func(w *world) {
			w.Kill("b")
			w.Storage("b").Connected, w.Storage("b").Error = true, "timeout"
		},
		"only just started": func(w *world) { w.Kill("b"); w.Replicas[0].Uptime = time.Second },
		"controller-1 did not answer": func(w *world) {
			w.Kill("b")
			w.Replicas = append(w.Replicas, repair.Replica{Pod: "controller-1", Node: "a", Error: "timeout"})
		},
		"cannot read pods": func(w *world) { w.Kill("b"); w.Unread = []repair.Unread{{Part: repair.Pods}} },
	} {
		w := shop()
		change(w)
		require.ErrorContains(t, errorOf(w.Cluster().Retire("b", nil)), phrase)
		require.ErrorContains(t, errorOf(w.Cluster().Retire("b", poolB)), phrase)
		require.Error(t, errorOf(w.Cluster().DeleteOrphan("pv-data")), phrase)
	}
}

func TestAnAbsentPoolIsLostOnlyIfTheOperatorSaysSo(t *testing.T) {
	w := shop()
	w.Pod("b", "data", core.PodPending)
	w.DropPools("b")
	require.Contains(t, findings(w, "PoolUnavailable"), "put the pool back in the chart's values")
	require.ErrorContains(t, errorOf(w.Cluster().DeleteOrphan("pv-data")), "may still exist")
	require.ErrorContains(t, errorOf(w.Cluster().Retire("b", nil)), "--lost-pool "+poolB[0])
	require.ErrorContains(t, errorOf(w.Cluster().Retire("b", []string{"default"})), "shows the ids")
	plan, err := w.Cluster().Retire("b", poolB)
	require.NoError(t, err)
	require.Equal(t, "pv/pv-data, claim shop/data, pod data-user: its pool is not on its node", plan[0].Summary)
	require.False(t, plan[0].Force)
}

func TestRetireADeadNode(t *testing.T) {
	w := shop()
	w.Pod("b", "data", core.PodRunning)
	w.Content("b", "nightly")
	w.Kill("b")
	w.Replicas = append(w.Replicas, repair.Replica{Pod: "controller-1", Node: "b", Error: "timeout"})
	plan, err := w.Cluster().Retire("b", nil)
	require.NoError(t, err)
	require.Len(t, plan, 2)
	require.Equal(t, "shop/nightly", plan[0].VolumeSnapshot.String())
	require.Equal(t, "pv/pv-data, claim shop/data, pod data-user: its node is not connected: it has been away for 3h", plan[1].Summary)
	require.True(t, plan[1].Force)

	w.Claims[0].UID = "a later claim"
	plan, err = w.Cluster().Retire("b", nil)
	require.NoError(t, err)
	require.Zero(t, plan[1].Claim)
	require.Empty(t, plan[1].Pods)

	w.Storage("a").Pools[0].Error = "it has not finished opening"
	require.ErrorContains(t, errorOf(w.Cluster().Retire("b", nil)), `may have moved to node "a"`)
	require.NoError(t, errorOf(w.Cluster().Retire("b", poolB)))
}

func TestAMistypedNodeIsUnknown(t *testing.T) {
	c := repairtest.New("worker-1", "master").Cluster()
	require.ErrorContains(t, errorOf(c.Retire("wroker-1", nil)), `is unknown: did you mean "worker-1"`)
	require.ErrorContains(t, errorOf(c.Adopt(repair.AdoptRequest{Node: "wroker-1"})), "is unknown")
}

func TestANodeIsAwayOnlyIfNoReplicaHasIt(t *testing.T) {
	w, behind := shop(), shop()
	behind.Disconnect("b")
	for _, replicas := range [][]repair.Replica{{w.Replicas[0], behind.Replicas[0]}, {behind.Replicas[0], w.Replicas[0]}} {
		w.Replicas = replicas
		require.True(t, w.Cluster().Diagnose("").Healthy())
	}
}

func TestWhatCouldNotBeCheckedIsNotHealthy(t *testing.T) {
	w := shop()
	w.Disconnect("b")
	w.Replicas[0].Uptime = time.Second
	diagnosis := w.Cluster().Diagnose("")
	require.Empty(t, diagnosis.Findings)
	require.False(t, diagnosis.Healthy())

	w.Replicas, w.Unread = nil, []repair.Unread{{Part: repair.Disks, Why: "no controller runs"}}
	require.NotEmpty(t, findings(w, "NoController"))
	w.Unread[0].Forbidden = true
	require.Empty(t, findings(w, "NoController"))
	require.False(t, w.Cluster().Diagnose("").Healthy())

	w = repairtest.New("a", "b")
	w.Disconnect("b")
	found, err := w.Cluster().Orphans()
	require.NoError(t, err)
	require.Len(t, found.Unchecked, 1)
}

func TestDoctorFinds(t *testing.T) {
	release := func(w *world, ago time.Duration) {
		w.Claims, w.PVs[0].Status = nil, core.PersistentVolumeStatus{Phase: core.VolumeReleased, LastPhaseTransitionTime: &meta.Time{Time: w.Now.Add(-ago)}}
	}
	for _, c := range []struct {
		check, phrase string
		change        func(*world)
	}{
		{"NodeCordoned", "kubectl uncordon b", func(w *world) { w.Pod("", "data", core.PodPending); w.Node("b").Spec.Unschedulable = true }},
		{"StuckDeletion", "its pool is not on its node", func(w *world) { release(w, time.Second); w.DropPools("b") }},
		{"StuckDeletion", "released 60m ago", func(w *world) { release(w, time.Hour) }},
		{"NodeNotConnected", "away for 3h", func(w *world) { w.Kill("b") }},
		{"VolumeMissing", "not in its pool", func(w *world) { w.Storage("b").Volumes = nil }},
		{"ClaimBoundElsewhere", "bound to pv/pv-data", func(w *world) {
			w.Claim("a", "old")
			w.Claims, w.PVs[1].Spec.ClaimRef = w.Claims[:1], &core.ObjectReference{Namespace: "shop", Name: "data"}
		}},
		{"LimitsAbovePool", `pool "default" on node/b`, func(w *world) {
			// A static PersistentVolume need not have our topology key.
			w.PVs[0].Spec.NodeAffinity, w.Claims[0].Annotations = nil, map[string]string{autogrow.LimitAnnotation: "9Ti"}
		}},
	} {
		w := shop()
		c.change(w)
		require.Contains(t, findings(w, c.check), c.phrase)
	}
	w := shop()
	release(w, time.Second)
	require.True(t, w.Cluster().Diagnose("").Healthy(), "a deletion that has just begun")
}

func TestAnOrphanThatIsInUseStays(t *testing.T) {
	for phrase, change := range map[string]func(*world){
		"still bound":              func(*world) {},
		"shop/data is still bound": func(w *world) { w.Claims[0].Spec.VolumeName = "static" },
		"is mounted":               func(w *world) { w.Claims, w.Storage("b").Volumes[0].Used = nil, new(int64(1)) },
		"for the copy": func(w *world) {
			w.Claims, w.Storage("a").Copies = nil, []volume.Copy{{Name: "clone", Source: w.Storage("b").Volumes[0].ID}}
		},
	} {
		w := shop()
		w.PVs = nil
		change(w)
		require.ErrorContains(t, errorOf(w.Cluster().DeleteOrphan("pv-data")), phrase)
	}
}

func TestSnapshots(t *testing.T) {
	w := shop()
	w.Content("b", "kept")
	w.Content("b", "being-taken")
	w.Contents[1].Status, w.Contents[1].Spec.Source.VolumeHandle = repair.ContentStatus{}, w.PVs[0].Spec.CSI.VolumeHandle
	id := w.Snapshot("b", "forgotten")
	found, err := w.Cluster().Orphans()
	require.NoError(t, err)
	require.Equal(t, 1, found.Count())
	plan, err := w.Cluster().DeleteOrphan(found.Snapshots[0].Name)
	require.NoError(t, err)
	require.Equal(t, id, plan[0].Destroys())

	adoption, err := w.Cluster().Adopt(repair.AdoptRequest{Node: "b"})
	require.NoError(t, err)
	require.Equal(t, repair.ContentSpec{
		Driver: "headroom-csi.io", DeletionPolicy: "Retain", Source: repair.ContentSource{SnapshotHandle: id},
		VolumeSnapshotRef: core.ObjectReference{Namespace: "shop", Name: "forgotten"},
	}, adoption.Snapshots[0].Content.Spec)

	w.Contents = append(w.Contents, *plan[0].DisposalContent)
	require.NoError(t, errorOf(w.Cluster().DeleteOrphan(id)), "an interrupted deletion can be repeated")

	w.Contents, w.NoSnapshotAPI, w.PVs = nil, true, nil
	require.ErrorContains(t, errorOf(w.Cluster().DeleteOrphan(id)), "no snapshot CRDs")
	adoption, err = w.Cluster().Adopt(repair.AdoptRequest{Node: "b"})
	require.NoError(t, err)
	require.Len(t, adoption.Volumes, 1)
	require.Len(t, adoption.Notes, 3)
}

func TestAdoptNeverGuessesBetweenVolumes(t *testing.T) {
	all, chosen := repair.AdoptRequest{Node: "b"}, repair.AdoptRequest{Node: "b", Names: []string{"pv-old"}, Claim: "shop/archive"}
	for phrase, change := range map[string]func(*world){
		"is bound to pv/pv-data": func(*world) {},
		"both name the claim":    func(w *world) { w.Claims, w.PVs = nil, nil },
		"already waits":          func(w *world) { w.Claims, w.PVs[0].Spec.ClaimRef.UID = nil, "" },
		"would not bind": func(w *world) {
			w.PVs, w.Storage("b").Volumes[0].Claim, w.Claims[0].Spec.VolumeName = nil, "", ""
			w.Claims[0].Spec.Resources.Requests = core.ResourceList{core.ResourceStorage: resource.MustParse("2Gi")}
		},
	} {
		w := shop()
		w.Volume("b", "old")
		w.Storage("b").Volumes[1].Claim = "shop/data"
		change(w)
		require.ErrorContains(t, errorOf(w.Cluster().Adopt(all)), phrase)
		adoption, err := w.Cluster().Adopt(chosen)
		require.NoError(t, err)
		require.Len(t, adoption.Volumes, 1)
		require.Equal(t, "archive", adoption.Volumes[0].PV.Spec.ClaimRef.Name)
	}
}

func TestAdoptWithAClaim(t *testing.T) {
	w, request := shop(), repair.AdoptRequest{Node: "b", Names: []string{"pv-data"}, Claim: "shop/next"}
	require.ErrorContains(t, errorOf(w.Cluster().Adopt(repair.AdoptRequest{Node: "b", Claim: "shop/next"})), "for one volume")
	require.ErrorContains(t, errorOf(w.Cluster().Adopt(repair.AdoptRequest{Node: "b", Claim: "next"})), "NAMESPACE/NAME")
	require.ErrorContains(t, errorOf(w.Cluster().Adopt(request)), "belongs to the claim shop/data")
	w.Claims, w.PVs[0].Status.Phase, w.PVs[0].Spec.PersistentVolumeReclaimPolicy = nil, core.VolumeReleased, core.PersistentVolumeReclaimRetain
	adoption, err := w.Cluster().Adopt(request)
	require.NoError(t, err)
	require.True(t, adoption.Volumes[0].Rebind)
	require.Equal(t, "next", adoption.Volumes[0].PV.Spec.ClaimRef.Name)
	require.Empty(t, adoption.Volumes[0].PV.Spec.ClaimRef.UID)
}

func TestAnInterruptedReplacementKeepsItsVolume(t *testing.T) {
	w := shop()
	w.MoveDisks("b", "a")
	w.Pod("b", "data", core.PodRunning)
	require.ErrorContains(t, errorOf(w.Cluster().Adopt(repair.AdoptRequest{Node: "a"})), "running pod")
	w.Pods = nil
	adoption, err := w.Cluster().Adopt(repair.AdoptRequest{Node: "a"})
	require.NoError(t, err)

	w.PVs, w.Claims = []core.PersistentVolume{*adoption.Volumes[0].StandIn}, nil
	require.Contains(t, findings(w, "AdoptInterrupted"), "kubectl headroom adopt a")
	require.ErrorContains(t, errorOf(w.Cluster().DeleteOrphan("pv-data")), "0 orphans")
	adoption, err = w.Cluster().Adopt(repair.AdoptRequest{Node: "a"})
	require.NoError(t, err)
	require.Equal(t, core.PersistentVolumeReclaimRetain, adoption.Volumes[0].PV.Spec.PersistentVolumeReclaimPolicy, "its claim went meanwhile")
}

func TestASilentNodeMayHaveTheData(t *testing.T) {
	w := repairtest.New("a", "b", "c")
	w.Claim("b", "data")
	w.Kill("b")
	w.Disconnect("c")
	require.ErrorContains(t, errorOf(w.Cluster().Retire("b", nil)), `may have moved to node "c"`)

	w = shop()
	w.MoveDisks("b", "a")
	w.Disconnect("b")
	require.Error(t, errorOf(w.Cluster().Adopt(repair.AdoptRequest{Node: "a"})), "node a may have an old copy")
}

func TestAdoptPassesOverNamesThatAreDone(t *testing.T) {
	w := shop()
	w.Volume("b", "left")
	plan, err := w.Cluster().Adopt(repair.AdoptRequest{Node: "b", Names: []string{"pv-data", "pv-left"}})
	require.NoError(t, err)
	require.Len(t, plan.Volumes, 1)
	require.Empty(t, plan.Within(repair.Adoption{}).Volumes)
	require.Error(t, errorOf(w.Cluster().Adopt(repair.AdoptRequest{Node: "b", Names: []string{"typo", "pv-left"}})))
}

func TestDoctorFindsALostClaim(t *testing.T) {
	w := shop()
	w.PVs, w.Claims[0].Status.Phase = nil, core.ClaimLost
	require.Contains(t, findings(w, "ClaimLost"), "adopt")
}

func TestAStagedBlockVolumeIsNotDeleted(t *testing.T) {
	w := shop()
	w.Volume("b", "raw")
	w.Storage("b").Volumes[1].Staged = true
	require.ErrorContains(t, errorOf(w.Cluster().DeleteOrphan("pv-raw")), "it is mounted")
}
