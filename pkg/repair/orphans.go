package repair

import (
	"errors"
	"fmt"

	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// Orphans is the result of `orphans`.
type Orphans struct {
	// Volumes and Snapshots are on a disk, and nothing refers to them.
	Volumes   []*Volume   `json:"volumes"`
	Snapshots []*Snapshot `json:"snapshots"`
	// PersistentVolumes and SnapshotContents refer to something that is not where they say.
	PersistentVolumes []Stranded `json:"persistentVolumes"`
	SnapshotContents  []Stranded `json:"volumeSnapshotContents"`
	// Unchecked names the nodes and pools that may hold more.
	Unchecked []string `json:"unchecked,omitempty"`
}

// Count returns how many there are.
func (o Orphans) Count() int {
	return len(o.Volumes) + len(o.Snapshots) + len(o.PersistentVolumes) + len(o.SnapshotContents)
}

// Stranded is a PersistentVolume or a VolumeSnapshotContent whose data is out of reach.
type Stranded struct {
	Name string `json:"name"`
	Node string `json:"node"`
	// Pool is the id of its pool.
	Pool string `json:"pool"`
	// Claim is "namespace/name" of its claim or its VolumeSnapshot.
	Claim  string `json:"claim,omitempty"`
	Reason string `json:"reason"`

	at location
	// One of these is set.
	pv      *core.PersistentVolume
	content *SnapshotContent
}

func (s Stranded) String() string {
	if s.pv != nil {
		return "pv/" + s.Name
	}
	return "volumesnapshotcontent/" + s.Name
}

func stranded(name, claim string, at location) Stranded {
	return Stranded{Name: name, Node: at.node, Pool: at.id.Pool, Claim: claim, Reason: at.reason, at: at}
}

// Orphans compares the disks with the objects that refer to them.
func (c *Cluster) Orphans() (Orphans, error) {
	if err := c.checkComplete(); err != nil {
		return Orphans{}, err
	}
	found := Orphans{Volumes: []*Volume{}, Snapshots: []*Snapshot{}, PersistentVolumes: c.strandedPVs(), SnapshotContents: c.strandedContents()}
	referred := c.referred()
	// The provisioner makes the PersistentVolume after the volume.
	awaited := map[string]bool{}
	for i, pvc := range c.Claims {
		awaited[ProvisionedName(&c.Claims[i])] = pvc.Status.Phase == core.ClaimPending
	}
	for _, id := range sortedKeys(c.Volumes) {
		if !referred[onDisk(id)] && !awaited[c.Volumes[id].Name] {
			found.Volumes = append(found.Volumes, c.Volumes[id])
		}
	}
	for _, id := range sortedKeys(c.Snapshots) {
		if !referred[onDisk(id)] {
			found.Snapshots = append(found.Snapshots, c.Snapshots[id])
		}
	}
	for _, node := range c.expectedNodes() {
		if !c.Answers(node) {
			found.Unchecked = append(found.Unchecked, fmt.Sprintf("node %q (it has not answered)", node))
		} else if name := c.unopened(node); name != "" {
			found.Unchecked = append(found.Unchecked, fmt.Sprintf("pool %q on node %q (it has not opened)", name, node))
		}
	}
	return found, nil
}

// referred holds, by onDisk, everything that an object names.
func (c *Cluster) referred() map[volume.ID]bool {
	referred := map[volume.ID]bool{}
	for i := range c.PVs {
		pv := &c.PVs[i]
		if saved := savedIn(pv); saved != nil {
			pv = saved
		}
		if id, ours := autogrow.VolumeID(pv); ours {
			referred[onDisk(id.String())] = true
		}
	}
	for _, content := range c.Contents {
		// An interrupted deletion must not hide the snapshot from the next.
		if id, ours := content.id(); ours && content.Name != disposalName(id.String()) {
			referred[onDisk(id.String())] = true
		}
	}
	return referred
}

func beingDeleted(pv *core.PersistentVolume) bool {
	released := pv.Status.Phase == core.VolumeReleased || pv.Status.Phase == core.VolumeFailed
	return released && pv.Spec.PersistentVolumeReclaimPolicy == core.PersistentVolumeReclaimDelete
}

func (c *Cluster) strandedPVs() []Stranded {
	found := []Stranded{}
	for _, name := range sortedKeys(c.pvs) {
		pv := c.pvs[name]
		id, ours := autogrow.VolumeID(pv)
		if !ours {
			continue
		}
		at := c.locate(id, c.nodeOf(id, pv))
		// A volume that is being deleted goes a moment before its PersistentVolume.
		if at.verdict == present || at.verdict == gone && beingDeleted(pv) {
			continue
		}
		one := stranded(name, claimName(pv), at)
		one.pv = pv
		found = append(found, one)
	}
	return found
}

func (c *Cluster) strandedContents() []Stranded {
	found := []Stranded{}
	for i, content := range c.Contents {
		id, ours := content.id()
		if !ours {
			continue
		}
		at := c.locate(id, c.nodeOf(id, nil))
		comingOrGoing := content.handle() == "" || content.DeletionTimestamp != nil && content.Spec.DeletionPolicy == "Delete"
		if at.verdict == present || at.verdict == gone && comingOrGoing {
			continue
		}
		ref := content.Spec.VolumeSnapshotRef
		one := stranded(content.Name, ref.Namespace+"/"+ref.Name, at)
		one.content = &c.Contents[i]
		found = append(found, one)
	}
	return found
}

// DeleteOrphan plans `orphans --delete`, for a name or an id.
func (c *Cluster) DeleteOrphan(name string) (Plan, error) {
	found, err := c.Orphans()
	if err != nil {
		return nil, err
	}
	var (
		plan    Plan
		refusal error
	)
	add := func(deletion Deletion, err error) { plan, refusal = append(plan, deletion), errors.Join(refusal, err) }
	for _, one := range append(found.PersistentVolumes, found.SnapshotContents...) {
		if one.Name == name {
			add(c.release(one), c.checkGone(one))
		}
	}
	for _, one := range found.Volumes {
		if one.Name == name || one.ID == name {
			add(c.disposeOfVolume(one), c.checkVolumeIdle(one))
		}
	}
	for _, one := range found.Snapshots {
		if one.Name == name || one.ID == name {
			add(c.disposeOfSnapshot(one), c.checkSnapshotIdle(one))
		}
	}
	if len(plan) != 1 {
		return nil, fmt.Errorf("%d orphans are called %q: `kubectl headroom orphans -o yaml` lists them with their ids", len(plan), name)
	}
	if refusal != nil {
		return nil, fmt.Errorf("%s: %w", name, refusal)
	}
	return plan, nil
}

func (c *Cluster) checkGone(one Stranded) error {
	if err := c.checkReleasable(one); err != nil {
		return err
	}
	if one.at.verdict != gone {
		return fmt.Errorf("%s, so its data may still exist: if the node or the disk is gone for good, run `kubectl headroom retire %s`", one.Reason, one.Node)
	}
	return nil
}

func (c *Cluster) checkVolumeIdle(one *Volume) error {
	if one.Used != nil || one.Staged {
		return fmt.Errorf("it is mounted on node %q: stop its pod, or keep it with `kubectl headroom adopt %[1]s %s`", one.Node, one.Name)
	}
	pvc := c.claimWithoutPV(one)
	// A PersistentVolume that was made by hand can have had any name.
	if last := c.claims[one.Claim]; last != nil && last.Spec.VolumeName != "" && c.pvs[last.Spec.VolumeName] == nil {
		pvc = last
	}
	if pvc != nil {
		return fmt.Errorf("the claim %s/%s is still bound to it: delete that, or keep it with `kubectl headroom adopt %s %s`", pvc.Namespace, pvc.Name, one.Node, one.Name)
	}
	return c.checkNoCopy(one.Name, one.ID)
}

func (c *Cluster) checkSnapshotIdle(one *Snapshot) error {
	if c.NoSnapshotAPI {
		return errNoSnapshotAPI
	}
	return c.checkNoCopy(one.Name, one.ID)
}

var errNoSnapshotAPI = errors.New("the cluster has no snapshot CRDs: install them and the snapshot controller, and upgrade the chart")

func (c *Cluster) checkNoCopy(name, id string) error {
	for _, made := range sortedKeys(c.Copies) {
		if made == name || volume.SameOnDisk(c.Copies[made].Source, id) {
			return fmt.Errorf("it is in use for the copy %s: wait for that to end", made)
		}
	}
	return nil
}

// claimWithoutPV returns the claim that is bound to a volume whose PersistentVolume was deleted, or nil.
func (c *Cluster) claimWithoutPV(one *Volume) *core.PersistentVolumeClaim {
	adopted := adoptedName(one.ID)
	for i, pvc := range c.Claims {
		name := pvc.Spec.VolumeName
		if name != "" && c.pvs[name] == nil && (name == one.Name || name == adopted) {
			return &c.Claims[i]
		}
	}
	return nil
}
