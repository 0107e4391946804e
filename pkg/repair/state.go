// Package repair decides what doctor, orphans, retire and adopt would do. Each decision is a pure
// function of a State: nothing here has a client or reads a clock.
package repair

import (
	"maps"
	"slices"
	"time"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"

	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// State is as much of the cluster as could be read.
type State struct {
	Now             time.Time
	DriverNamespace string

	Claims   []core.PersistentVolumeClaim
	PVs      []core.PersistentVolume
	Classes  []storage.StorageClass
	Pods     []core.Pod
	Nodes    []core.Node
	CSINodes []storage.CSINode
	Contents []SnapshotContent
	// NoSnapshotAPI says that the snapshot CRDs are not installed, so that Contents is known to be empty.
	NoSnapshotAPI bool
	// Replicas has each controller pod that runs.
	Replicas []Replica
	// Unread has what could not be read.
	Unread []Unread
}

// Part is a part of a State that is read by itself.
type Part string

// The parts, as messages name them.
const (
	OtherClaims Part = "other namespaces' claims"
	PVs         Part = "PersistentVolumes"
	Classes     Part = "storage classes"
	Pods        Part = "pods"
	Nodes       Part = "nodes"
	CSINodes    Part = "which nodes run the driver"
	Contents    Part = "VolumeSnapshotContents"
	Disks       Part = "the nodes' pools and volumes"
	Quotas      Part = "the namespace's quotas"
)

// Unread is a part that could not be read.
type Unread struct {
	Part Part
	Why  string
	// Forbidden says that the user lacks the right.
	Forbidden bool
}

func (u Unread) String() string { return string(u.Part) + " (" + u.Why + ")" }

// Volume is a volume on a disk.
type Volume struct {
	router.VolumeStatus
	Node string `json:"node"`
}

// Snapshot is a snapshot on a disk.
type Snapshot struct {
	router.SnapshotStatus
	Node string `json:"node"`
}

// Cluster is a State with its indexes. Its methods change nothing.
type Cluster struct {
	State
	// Storage is what the replicas know between them, by node. It is nil if none answered.
	Storage map[string]*router.NodeStatus
	// Volumes and Snapshots are by id, and Copies by the name of what they make.
	Volumes   map[string]*Volume
	Snapshots map[string]*Snapshot
	Copies    map[string]volume.Copy

	pvs     map[string]*core.PersistentVolume
	classes map[string]*storage.StorageClass
	nodes   map[string]*core.Node
	// claims and users are by "namespace/name" of the claim.
	claims map[string]*core.PersistentVolumeClaim
	users  map[string][]*core.Pod
	// named holds volumes by the name that they were made under.
	named map[string]*Volume
	// holders has a node that holds each volume or snapshot, by onDisk.
	holders map[volume.ID]string
	// nodeNames is by the hash that ids carry.
	nodeNames map[string]string
}

// Index prepares a state for decisions.
func Index(state State) *Cluster {
	c := &Cluster{
		State: state, Storage: merge(state.Replicas),
		Volumes: map[string]*Volume{}, Snapshots: map[string]*Snapshot{}, Copies: map[string]volume.Copy{},
		pvs: byName(state.PVs), classes: byName(state.Classes), nodes: byName(state.Nodes),
		claims: map[string]*core.PersistentVolumeClaim{}, users: map[string][]*core.Pod{},
		named: map[string]*Volume{}, holders: map[volume.ID]string{}, nodeNames: map[string]string{},
	}
	for i, pvc := range state.Claims {
		c.claims[pvc.Namespace+"/"+pvc.Name] = &state.Claims[i]
	}
	for i := range state.Pods {
		for _, claim := range claimsOfPod(&state.Pods[i]) {
			c.users[claim] = append(c.users[claim], &state.Pods[i])
		}
	}
	for name := range c.nodes {
		c.nodeNames[volume.NodeHash(name)] = name
	}
	for _, name := range sortedKeys(c.Storage) {
		c.indexNode(c.Storage[name])
	}
	return c
}

func (c *Cluster) indexNode(node *router.NodeStatus) {
	c.nodeNames[volume.NodeHash(node.Name)] = node.Name
	for _, one := range node.Copies {
		c.Copies[one.Name] = one
	}
	for _, one := range node.Volumes {
		c.Volumes[one.ID] = &Volume{one, node.Name}
		c.named[one.Name] = c.Volumes[one.ID]
		c.holders[onDisk(one.ID)] = node.Name
	}
	for _, one := range node.Snapshots {
		c.Snapshots[one.ID] = &Snapshot{one, node.Name}
		c.holders[onDisk(one.ID)] = node.Name
	}
}

// Read reports whether a part could be read.
func (s State) Read(part Part) bool {
	return !slices.ContainsFunc(s.Unread, func(u Unread) bool { return u.Part == part })
}

// onDisk leaves the node out of an id, since what is on a disk that moves keeps the rest.
func onDisk(text string) volume.ID {
	id, _ := volume.ParseAnyID(text)
	id.Node = ""
	return id
}

// idOn returns the id that a volume or snapshot has while its disk is in that node.
func idOn(node string, id volume.ID) string {
	id.Node = volume.NodeHash(node)
	return id.String()
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

func byName[T any, P interface {
	*T
	GetName() string
}](items []T) map[string]P {
	named := make(map[string]P, len(items))
	for i := range items {
		named[P(&items[i]).GetName()] = &items[i]
	}
	return named
}
