// Package repairtest builds states of a cluster for tests.
package repairtest

import (
	"slices"
	"time"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// Namespace holds every claim, pod and VolumeSnapshot.
const Namespace = "shop"

// World is a state with one settled replica.
type World struct{ repair.State }

// PoolID returns the id of the pool that a node starts with.
func PoolID(node string) string { return string(volume.KeyOf(node)) }

// New returns a healthy cluster with no volumes. Each node has a pool "default".
func New(nodes ...string) *World {
	w := &World{repair.State{
		Now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC), DriverNamespace: "headroom-system",
		Replicas: []repair.Replica{{Pod: "controller-0", Node: nodes[0], Uptime: time.Hour}},
		Classes: []storage.StorageClass{{
			ObjectMeta:  meta.ObjectMeta{Name: "headroom", Annotations: map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}},
			Provisioner: driver.Name, AllowVolumeExpansion: new(true),
		}},
	}}
	for _, name := range nodes {
		object := meta.ObjectMeta{Name: name}
		w.Nodes = append(w.Nodes, core.Node{ObjectMeta: object, Status: core.NodeStatus{Conditions: []core.NodeCondition{{Type: core.NodeReady, Status: core.ConditionTrue}}}})
		w.CSINodes = append(w.CSINodes, storage.CSINode{ObjectMeta: object, Spec: storage.CSINodeSpec{Drivers: []storage.CSINodeDriver{{Name: driver.Name}}}})
		w.Replicas[0].Nodes = append(w.Replicas[0].Nodes, router.NodeStatus{
			Name: name, Connected: true, Pools: []router.PoolStatus{{Name: "default", ID: PoolID(name), Free: size.TiB, FreeForNew: size.TiB}},
		})
	}
	return w
}

// Cluster indexes the state as it is now.
func (w *World) Cluster() *repair.Cluster { return repair.Index(w.State) }

// Storage returns what the first replica says of a node.
func (w *World) Storage(node string) *router.NodeStatus {
	nodes := w.Replicas[0].Nodes
	return &nodes[slices.IndexFunc(nodes, func(n router.NodeStatus) bool { return n.Name == node })]
}

// Node returns a node's object.
func (w *World) Node(name string) *core.Node {
	return &w.Nodes[slices.IndexFunc(w.Nodes, func(n core.Node) bool { return n.Name == name })]
}

func object(namespace, name string) meta.ObjectMeta {
	return meta.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID("uid-" + name)}
}

// Volume puts the volume "pv-NAME" on a disk, with the claim NAME in its record.
func (w *World) Volume(node, name string) string {
	id := volume.ID{Node: volume.NodeHash(node), Pool: PoolID(node), Key: volume.KeyOf("pv-" + name)}.String()
	status := w.Storage(node)
	status.Volumes = append(status.Volumes, router.VolumeStatus{ID: id, Pool: "default", Name: "pv-" + name, Claim: Namespace + "/" + name, Content: "ext4", Size: size.GiB})
	return id
}

// Claim adds a volume with its PersistentVolume and its bound claim.
func (w *World) Claim(node, name string) string {
	id, capacity := w.Volume(node, name), core.ResourceList{core.ResourceStorage: resource.MustParse("1Gi")}
	pvc := core.PersistentVolumeClaim{
		ObjectMeta: object(Namespace, name),
		Spec:       core.PersistentVolumeClaimSpec{VolumeName: "pv-" + name, StorageClassName: new("headroom"), Resources: core.VolumeResourceRequirements{Requests: capacity}},
		Status:     core.PersistentVolumeClaimStatus{Phase: core.ClaimBound, Capacity: capacity},
	}
	w.Claims = append(w.Claims, pvc)
	w.PVs = append(w.PVs, core.PersistentVolume{
		ObjectMeta: object("", "pv-"+name),
		Spec: core.PersistentVolumeSpec{
			Capacity: capacity, StorageClassName: "headroom", PersistentVolumeReclaimPolicy: core.PersistentVolumeReclaimDelete,
			PersistentVolumeSource: core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: driver.Name, VolumeHandle: id}},
			ClaimRef:               &core.ObjectReference{Namespace: Namespace, Name: name, UID: pvc.UID},
			NodeAffinity: &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{{
				MatchExpressions: []core.NodeSelectorRequirement{{Key: driver.TopologyKey, Operator: core.NodeSelectorOpIn, Values: []string{node}}},
			}}}},
		},
		Status: core.PersistentVolumeStatus{Phase: core.VolumeBound},
	})
	return id
}

// Pod adds the pod "CLAIM-user".
func (w *World) Pod(node, claim string, phase core.PodPhase) {
	source := core.VolumeSource{PersistentVolumeClaim: &core.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
	w.Pods = append(w.Pods, core.Pod{
		ObjectMeta: object(Namespace, claim+"-user"), Spec: core.PodSpec{NodeName: node, Volumes: []core.Volume{{Name: "data", VolumeSource: source}}}, Status: core.PodStatus{Phase: phase},
	})
}

// Snapshot puts the snapshot "snapshot-uid-NAME" on a disk.
func (w *World) Snapshot(node, name string) string {
	id := volume.ID{Node: volume.NodeHash(node), Pool: PoolID(node), Key: volume.SnapshotKeyOf("snapshot-uid-" + name), Snapshot: true}.String()
	status := w.Storage(node)
	status.Snapshots = append(status.Snapshots, router.SnapshotStatus{ID: id, Pool: "default", Name: "snapshot-uid-" + name, Claim: Namespace + "/" + name, Size: size.GiB, Ready: true})
	return id
}

// Content adds a snapshot with its VolumeSnapshotContent "content-NAME".
func (w *World) Content(node, name string) string {
	id := w.Snapshot(node, name)
	w.Contents = append(w.Contents, repair.SnapshotContent{
		TypeMeta:   meta.TypeMeta{APIVersion: "snapshot.storage.k8s.io/v1", Kind: "VolumeSnapshotContent"},
		ObjectMeta: object("", "content-"+name),
		Spec:       repair.ContentSpec{Driver: driver.Name, DeletionPolicy: "Delete", VolumeSnapshotRef: core.ObjectReference{Namespace: Namespace, Name: name, UID: object("", name).UID}},
		Status:     repair.ContentStatus{SnapshotHandle: id},
	})
	return id
}

// DropPools leaves a connected node with no pool.
func (w *World) DropPools(node string) {
	*w.Storage(node) = router.NodeStatus{Name: node, Connected: true}
}

// Disconnect has a node's driver leave, three hours ago.
func (w *World) Disconnect(node string) {
	*w.Storage(node) = router.NodeStatus{Name: node, Since: w.Now.Add(-3 * time.Hour)}
}

// Kill has Kubernetes lose the node too.
func (w *World) Kill(node string) {
	w.Disconnect(node)
	w.Node(node).Status.Conditions[0].Status = core.ConditionUnknown
}

// MoveDisks takes a node's pools to another.
func (w *World) MoveDisks(from, to string) {
	source, target := w.Storage(from), w.Storage(to)
	rename := func(text string) string {
		id, _ := volume.ParseAnyID(text)
		id.Node = volume.NodeHash(to)
		return id.String()
	}
	target.Pools = append(target.Pools, source.Pools...)
	for _, one := range source.Volumes {
		one.ID = rename(one.ID)
		target.Volumes = append(target.Volumes, one)
	}
	for _, one := range source.Snapshots {
		one.ID = rename(one.ID)
		target.Snapshots = append(target.Snapshots, one)
	}
	w.DropPools(from)
}
