package repair

import (
	"cmp"
	"fmt"
	"slices"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Plan is what `retire` or `orphans --delete` would delete.
type Plan []Deletion

// Object names one object, and no later one of the same name.
type Object struct {
	Namespace, Name string
	UID             types.UID
}

func (o Object) String() string { return o.Namespace + "/" + o.Name }

// Deletion is one step of a plan. It releases a PV or a Content, which touches no disk, or else it destroys data.
type Deletion struct {
	// Summary says what goes, and why.
	Summary string

	PV, Claim Object
	Pods      []Object
	// Force says that no kubelet is left to confirm that the pods have ended.
	Force bool

	Content, VolumeSnapshot Object

	// DisposalPV and DisposalContent are made only to have the sidecars delete what they name.
	// So destroying data takes the right to make such objects, and no back door.
	DisposalPV      *core.PersistentVolume
	DisposalContent *SnapshotContent
}

// Destroys returns the id of the volume or snapshot whose data is deleted, or "".
func (d Deletion) Destroys() string {
	switch {
	case d.DisposalPV != nil:
		return d.DisposalPV.Spec.CSI.VolumeHandle
	case d.DisposalContent != nil:
		return d.DisposalContent.Spec.Source.SnapshotHandle
	}
	return ""
}

// Within returns the steps of a fresh plan that delete nothing beyond what a confirmed one showed.
func (p Plan) Within(confirmed Plan) (kept Plan) {
	for _, step := range p {
		if slices.ContainsFunc(confirmed, step.within) {
			kept = append(kept, step)
		}
	}
	return kept
}

func (d Deletion) within(shown Deletion) bool {
	for _, pod := range d.Pods {
		if !slices.Contains(shown.Pods, pod) {
			return false
		}
	}
	sameOrNone := func(now, before Object) bool { return now == before || now == Object{} }
	return d.PV == shown.PV && d.Content == shown.Content && d.Destroys() == shown.Destroys() &&
		sameOrNone(d.Claim, shown.Claim) && sameOrNone(d.VolumeSnapshot, shown.VolumeSnapshot)
}

// release removes a stranded object, with its claim and the pods that wait on that, or with its VolumeSnapshot.
func (c *Cluster) release(one Stranded) Deletion {
	d, goes := Deletion{Force: one.at.verdict == nodeDead}, one.String()
	if one.content != nil {
		d.Content = Object{Name: one.Name, UID: one.content.UID}
		if ref := one.content.Spec.VolumeSnapshotRef; ref.UID != "" {
			d.VolumeSnapshot = Object{ref.Namespace, ref.Name, ref.UID}
			goes += ", volumesnapshot " + one.Claim
		}
	} else {
		d.PV = Object{Name: one.Name, UID: one.pv.UID}
		if pvc := c.boundClaim(one.pv); pvc != nil {
			d.Claim = Object{pvc.Namespace, pvc.Name, pvc.UID}
			goes += ", claim " + one.Claim
			for _, pod := range c.users[one.Claim] {
				d.Pods = append(d.Pods, Object{pod.Namespace, pod.Name, pod.UID})
				goes += ", pod " + pod.Name
			}
		}
	}
	d.Summary = goes + ": " + one.Reason
	return d
}

func disposalName(id string) string { return "orphan-" + string(onDisk(id).Key) }

func (c *Cluster) disposeOfVolume(one *Volume) Deletion {
	pv := persistentVolumeFor(one, disposalName(one.ID))
	// The provisioner deletes a volume whose claim is gone.
	pv.Spec.PersistentVolumeReclaimPolicy = core.PersistentVolumeReclaimDelete
	pv.Spec.ClaimRef = &core.ObjectReference{Namespace: c.DriverNamespace, Name: pv.Name, UID: "00000000-0000-0000-0000-000000000000"}
	return Deletion{DisposalPV: pv, Summary: fmt.Sprintf("volume %s: %s on node %q, last used by %s", one.Name, Rough(one.Size), one.Node, cmp.Or(one.Claim, "no claim"))}
}

func (c *Cluster) disposeOfSnapshot(one *Snapshot) Deletion {
	name := disposalName(one.ID)
	content := contentFor(one, name, "Delete", core.ObjectReference{Namespace: c.DriverNamespace, Name: name})
	// The snapshot controller adds this only once a VolumeSnapshot is bound. Without it, the object would go before the snapshotter has acted.
	content.Finalizers = []string{"snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"}
	return Deletion{DisposalContent: content, Summary: fmt.Sprintf("snapshot %s: %s on node %q, taken for %s", one.Name, Rough(one.Size), one.Node, cmp.Or(one.Claim, "no VolumeSnapshot"))}
}
