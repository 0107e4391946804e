package repair

import (
	"encoding/json"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/driver"
)

// A PersistentVolume's id and node cannot change, so it is deleted and made again. Meanwhile a stand-in holds its definition.
// That is a PersistentVolume too, so that only those who may make one can decide what a later run makes.
const savedAnnotation = driver.Name + "/replacement"

func standInName(id string) string { return "adopting-" + string(onDisk(id).Key) }
func adoptedName(id string) string { return "adopted-" + string(onDisk(id).Key) }

// standInFor returns a stand-in that no claim binds to and no driver serves.
func (c *Cluster) standInFor(pv *core.PersistentVolume) (*core.PersistentVolume, error) {
	text, err := json.Marshal(pv)
	name := standInName(pv.Spec.CSI.VolumeHandle)
	return &core.PersistentVolume{
		ObjectMeta: meta.ObjectMeta{Name: name, Annotations: map[string]string{savedAnnotation: string(text)}},
		Spec: core.PersistentVolumeSpec{
			Capacity: pv.Spec.Capacity, AccessModes: pv.Spec.AccessModes,
			PersistentVolumeReclaimPolicy: core.PersistentVolumeReclaimRetain,
			PersistentVolumeSource:        core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: "stand-in." + driver.Name, VolumeHandle: name}},
			ClaimRef:                      &core.ObjectReference{Namespace: c.DriverNamespace, Name: name},
		},
	}, err
}

// savedIn returns the definition that a stand-in holds, or nil if pv is none.
func savedIn(pv *core.PersistentVolume) *core.PersistentVolume {
	if pv == nil || pv.Annotations[savedAnnotation] == "" {
		return nil
	}
	var saved core.PersistentVolume
	err := json.Unmarshal([]byte(pv.Annotations[savedAnnotation]), &saved)
	if _, ours := autogrow.VolumeID(&saved); err != nil || !ours {
		return nil
	}
	return &saved
}

// persistentVolumeFor describes a volume that no claim has yet, and that outlives its claim.
func persistentVolumeFor(one *Volume, name string) *core.PersistentVolume {
	pv := &core.PersistentVolume{
		ObjectMeta: meta.ObjectMeta{Name: name, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": driver.Name}},
		Spec: core.PersistentVolumeSpec{
			Capacity:                      core.ResourceList{core.ResourceStorage: *resource.NewQuantity(max(one.Size, 1), resource.BinarySI)},
			AccessModes:                   []core.PersistentVolumeAccessMode{core.ReadWriteOnce},
			PersistentVolumeReclaimPolicy: core.PersistentVolumeReclaimRetain,
			PersistentVolumeSource:        core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: driver.Name, VolumeHandle: one.ID, FSType: one.Content}},
			NodeAffinity: &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{{
				MatchExpressions: []core.NodeSelectorRequirement{{Key: driver.TopologyKey, Operator: core.NodeSelectorOpIn, Values: []string{driver.TopologyValue(one.Node)}}},
			}}}},
		},
	}
	if one.Content == backend.Block {
		pv.Spec.VolumeMode, pv.Spec.CSI.FSType = new(core.PersistentVolumeBlock), ""
	}
	return pv
}

// rehome copies a PersistentVolume for the node that has its volume now. Its claim binds to the copy.
func (c *Cluster) rehome(old *core.PersistentVolume, one *Volume) *core.PersistentVolume {
	pv := &core.PersistentVolume{ObjectMeta: meta.ObjectMeta{Name: old.Name, Labels: old.Labels, Annotations: old.Annotations}, Spec: *old.Spec.DeepCopy()}
	pv.Spec.CSI.VolumeHandle, pv.Spec.NodeAffinity = one.ID, persistentVolumeFor(one, "").Spec.NodeAffinity
	// A volume whose claim has gone must not be deleted by being adopted.
	if pvc := c.boundClaim(old); pvc == nil || pvc.DeletionTimestamp != nil {
		pv.Spec.PersistentVolumeReclaimPolicy = core.PersistentVolumeReclaimRetain
	}
	return pv
}
