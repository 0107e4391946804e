package repair

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
)

// revive describes a volume that has no PersistentVolume, reserved for the claim that last had it.
func (c *Cluster) revive(one *Volume, r AdoptRequest, found Orphans) (*core.PersistentVolume, error) {
	name, claim := one.Name, cmp.Or(r.Claim, one.Claim)
	if len(validation.IsDNS1123Subdomain(name)) > 0 || c.pvs[name] != nil {
		name = adoptedName(one.ID)
	}
	if pvc := c.claimWithoutPV(one); pvc != nil {
		name, claim = pvc.Spec.VolumeName, pvc.Namespace+"/"+pvc.Name
		if r.Claim != "" && r.Claim != claim {
			return nil, fmt.Errorf("the claim %s is still bound to it: delete that first, or leave out --claim", claim)
		}
	} else if err := checkNoRival(one, r, found); err != nil {
		return nil, err
	}
	pv := persistentVolumeFor(one, name)
	pv.Spec.StorageClassName = r.Class
	if err := c.reserve(pv, one, claim); err != nil {
		return nil, err
	}
	if pv.Spec.StorageClassName == "" && c.claims[claim] == nil {
		candidates := slices.DeleteFunc(sortedKeys(c.classes), func(name string) bool {
			return c.classes[name].Provisioner != driver.Name || poolOfClass(c.classes[name]) != one.Pool
		})
		if len(candidates) != 1 {
			return nil, fmt.Errorf("its pool %q has the classes %q: name one with --class", one.Pool, candidates)
		}
		pv.Spec.StorageClassName = candidates[0]
	}
	if class := c.classes[pv.Spec.StorageClassName]; class != nil && pv.Spec.VolumeMode == nil {
		pv.Spec.MountOptions = class.MountOptions
	}
	return pv, nil
}

// checkNoRival refuses to choose between two volumes that name one claim.
func checkNoRival(one *Volume, r AdoptRequest, found Orphans) error {
	if r.Claim != "" || one.Claim == "" {
		return nil
	}
	for _, other := range found.Volumes {
		if other != one && other.Claim == one.Claim {
			return fmt.Errorf("it and volume %s on node %q both name the claim %s: choose with `kubectl headroom adopt NODE VOLUME --claim NAMESPACE/NAME`",
				other.Name, other.Node, one.Claim)
		}
	}
	return nil
}

// reserve points a PersistentVolume at a claim, unless that claim would get another volume or an empty one.
func (c *Cluster) reserve(pv *core.PersistentVolume, one *Volume, claim string) error {
	namespace, name, named := strings.Cut(claim, "/")
	if !named {
		return nil
	}
	const otherClaim = "give this volume another with --claim NAMESPACE/NAME"
	pv.Spec.ClaimRef = &core.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: name}
	pvc := c.claims[claim]
	if pvc != nil && pvc.Spec.VolumeName != "" && pvc.Spec.VolumeName != pv.Name {
		return fmt.Errorf("its claim %s is bound to pv/%s: delete that claim, or %s", claim, pvc.Spec.VolumeName, otherClaim)
	}
	for i, other := range c.PVs {
		waits := claimName(&c.PVs[i]) == claim && (other.Spec.ClaimRef.UID == "" || pvc != nil && other.Spec.ClaimRef.UID == pvc.UID)
		if waits && other.Name != pv.Name {
			return fmt.Errorf("pv/%s already waits for the claim %s: %s", other.Name, claim, otherClaim)
		}
	}
	if pvc == nil {
		return nil
	}
	if pvc.Spec.VolumeName == "" && (autogrow.Request(pvc) > one.Size || isBlock(pvc.Spec.VolumeMode) != isBlock(pv.Spec.VolumeMode)) {
		return fmt.Errorf("the claim %s would not bind to its %s of %s: make the claim again to fit, or %s", claim, Rough(one.Size), one.Content, otherClaim)
	}
	pv.Spec.ClaimRef.UID, pv.Spec.AccessModes, pv.Spec.StorageClassName = pvc.UID, pvc.Spec.AccessModes, autogrow.ClassName(pvc)
	return nil
}

func isBlock(mode *core.PersistentVolumeMode) bool {
	return mode != nil && *mode == core.PersistentVolumeBlock
}

// rebind reserves a PersistentVolume that no claim has for another claim.
func (c *Cluster) rebind(old *core.PersistentVolume, one *Volume, claim string) (VolumeAdoption, error) {
	if c.boundClaim(old) != nil || old.Status.Phase == core.VolumeBound || beingDeleted(old) {
		return VolumeAdoption{}, fmt.Errorf("pv/%s belongs to the claim %s: set its policy to Retain, and delete that claim first", old.Name, claimName(old))
	}
	pv := old.DeepCopy()
	// If the claim binds elsewhere meanwhile, Kubernetes releases this one.
	pv.Spec.PersistentVolumeReclaimPolicy = core.PersistentVolumeReclaimRetain
	return VolumeAdoption{PV: pv, Rebind: true}, c.reserve(pv, one, claim)
}
