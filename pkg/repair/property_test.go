package repair_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/repair/repairtest"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

var seed = flag.Uint64("seed", 1, "the seed of the random clusters")

// truth is what is really so in a random cluster. The plans see only the state that is derived from it, and are judged only by this.
type truth struct {
	*world
	random *rand.Rand
	items  []*item
	// diskAt is where the disk that each node began with is now, or "" if it is destroyed.
	diskAt map[string]string
	// off holds the nodes that have no power, and connected those whose driver reaches some replica.
	off, connected map[string]bool
	// unlisted holds the nodes whose values leave out the disk that came from another.
	unlisted map[string]bool
}

// item is a volume or a snapshot.
type item struct {
	name, home, id string
	// erased says that it is no longer on its disk, referred that an object names it, and running that a pod was started on it.
	erased, referred, running, copied bool
}

var nodeNames = []string{"a", "b", "c"}

func (tr *truth) oneIn(n int) bool { return tr.random.IntN(n) == 0 }

func newTruth(random *rand.Rand) *truth {
	tr := &truth{
		world: repairtest.New(append([]string{"control"}, nodeNames...)...), random: random,
		diskAt: map[string]string{}, off: map[string]bool{}, connected: map[string]bool{}, unlisted: map[string]bool{},
	}
	for i := range 1 + random.IntN(6) {
		tr.addItem(fmt.Sprint("item", i), nodeNames[random.IntN(len(nodeNames))])
	}
	for i, node := range nodeNames {
		tr.diskAt[node] = node
		switch {
		case tr.oneIn(6):
			tr.diskAt[node] = ""
			tr.DropPools(node)
		case i > 0 && tr.oneIn(5):
			tr.diskAt[node] = "a"
			tr.MoveDisks(node, "a")
		}
	}
	for _, node := range nodeNames {
		tr.afflict(node)
	}
	tr.addReplica()
	return tr
}

func (tr *truth) addItem(name, home string) {
	it := &item{name: name, home: home, erased: tr.oneIn(4), referred: !tr.oneIn(4), copied: tr.oneIn(8)}
	tr.items = append(tr.items, it)
	status := tr.Storage(home)
	volumes, snapshots := status.Volumes, status.Snapshots
	switch snapshot := tr.oneIn(3); {
	case snapshot && it.referred:
		it.id = tr.Content(home, name)
	case snapshot:
		it.id = tr.Snapshot(home, name)
	case it.referred:
		it.id, it.running = tr.Claim(home, name), tr.oneIn(2)
		if it.running {
			tr.Pod(home, name, core.PodRunning)
		} else {
			tr.Pod(home, name, core.PodPending)
		}
		if tr.oneIn(4) {
			tr.PVs[len(tr.PVs)-1].Spec.NodeAffinity = nil
		}
		// Someone has forced the PersistentVolume away from under its claim.
		if tr.oneIn(6) {
			tr.PVs = tr.PVs[:len(tr.PVs)-1]
		}
	default:
		it.id = tr.Volume(home, name)
	}
	if it.erased {
		status.Volumes, status.Snapshots = volumes, snapshots
	}
	if it.copied {
		control := tr.Storage("control")
		control.Copies = append(control.Copies, volume.Copy{Name: "copy-of-" + name, Source: it.id})
	}
}

func (tr *truth) afflict(node string) {
	tr.connected[node] = true
	switch status := tr.Storage(node); tr.random.IntN(12) {
	case 0, 1, 2:
		tr.off[node], tr.connected[node] = true, false
		tr.Kill(node)
	case 3:
		tr.connected[node] = false
		tr.Disconnect(node)
	case 4:
		tr.unlisted[node] = true
		tr.DropPools(node)
	case 5:
		tr.DropPools(node)
		status.Pools = []router.PoolStatus{{Name: "default", Error: "it has not finished opening"}}
	case 6:
		tr.DropPools(node)
		status.Error = "timeout"
	case 7, 8:
		// Only its kubelet is dead.
		tr.Node(node).Status.Conditions[0].Status = core.ConditionUnknown
	}
}

// addReplica adds one that lacks some nodes. The first, which has them all, may then be silent or gone.
func (tr *truth) addReplica() {
	second := repair.Replica{Pod: "controller-1", Node: "control", Uptime: time.Hour}
	for _, status := range tr.Replicas[0].Nodes {
		if status.Name == "control" || tr.oneIn(2) {
			second.Nodes = append(second.Nodes, status)
		}
	}
	switch tr.random.IntN(8) {
	case 0:
		tr.Replicas[0].Error, tr.Replicas[0].Nodes = "timeout", nil
	case 1:
		tr.Replicas, second.Uptime = nil, time.Second
	}
	tr.Replicas = slices.Insert(tr.Replicas, tr.random.IntN(len(tr.Replicas)+1), second)
}

// judge fails if a step does harm, and otherwise returns its kind.
func (tr *truth) judge(t *testing.T, step repair.Deletion, declaredLost bool) string {
	t.Helper()
	it := tr.items[slices.IndexFunc(tr.items, func(it *item) bool {
		return step.PV.Name == "pv-"+it.name || step.Content.Name == "content-"+it.name || volume.SameOnDisk(step.Destroys(), it.id)
	})]
	if step.Destroys() != "" {
		require.False(t, it.referred || it.copied, "destroys what is in use: %s", step.Summary)
		id, _ := volume.ParseAnyID(it.id)
		return "destroy " + id.Kind()
	}
	require.Contains(t, []string{"", it.name}, step.Claim.Name)
	require.False(t, it.running && !tr.off[it.home], "deletes a running pod's claim: %s", step.Summary)
	at := tr.diskAt[it.home]
	// A disk in another node, whose values do not list it, shows nowhere.
	invisible := at != it.home && tr.unlisted[at]
	if !it.erased && tr.connected[at] && !invisible && !declaredLost {
		require.Fail(t, "releases data that is on a connected node", step.Summary)
	}
	switch {
	case step.Content.Name != "":
		return "release content"
	case tr.off[it.home]:
		return "release dead"
	case declaredLost:
		return "release declared"
	}
	return "release erased"
}

func TestNoPlanDeletesWhatIsInUseOrMayExist(t *testing.T) {
	counts := map[string]int{}
	for round := range uint64(2000) {
		tr := newTruth(rand.New(rand.NewPCG(*seed, round)))
		c := tr.Cluster()
		judge := func(plan repair.Plan, err error, declaredLost bool) {
			if err != nil {
				require.Empty(t, plan)
				counts["refused"]++
			}
			for _, step := range plan {
				counts[tr.judge(t, step, declaredLost)]++
			}
		}
		for _, node := range nodeNames {
			plan, err := c.Retire(node, nil)
			judge(plan, err, false)
			// The operator may be wrong about a disk that is out of sight. What is in use must stay even then.
			plan, err = c.Retire(node, []string{repairtest.PoolID(node)})
			judge(plan, err, true)
		}
		for _, it := range tr.items {
			for _, name := range []string{"pv-" + it.name, "content-" + it.name, "snapshot-uid-" + it.name} {
				plan, err := c.DeleteOrphan(name)
				judge(plan, err, false)
			}
		}
	}
	t.Log(counts)
	for _, kind := range []string{"destroy volume", "destroy snapshot", "release content", "release dead", "release declared", "release erased", "refused"} {
		require.Greater(t, counts[kind], 50, kind)
	}
}
