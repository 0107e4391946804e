package repair

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/pool"
)

// Claim is a claim with all that is known of it. Each pointer but the first may be nil.
type Claim struct {
	*core.PersistentVolumeClaim
	Class  *storage.StorageClass
	Volume *Volume
	Node   string
	Ours   bool
}

func (c Claim) String() string { return c.Namespace + "/" + c.Name }

// Describe gathers what is known of a claim.
func (c *Cluster) Describe(pvc *core.PersistentVolumeClaim) Claim {
	claim := Claim{PersistentVolumeClaim: pvc, Class: c.classes[autogrow.ClassName(pvc)], Node: pvc.Annotations["volume.kubernetes.io/selected-node"]}
	if pv := c.pvs[pvc.Spec.VolumeName]; pv != nil {
		if id, ours := autogrow.VolumeID(pv); ours {
			claim.Ours, claim.Node, claim.Volume = true, c.nodeOf(id, pv), c.Volumes[id.String()]
		}
		return claim
	}
	if named := c.named[pvc.Spec.VolumeName]; named != nil && pvc.Spec.VolumeName != "" {
		claim.Volume, claim.Node = named, named.Node
	}
	provisioner := cmp.Or(pvc.Annotations["volume.kubernetes.io/storage-provisioner"], pvc.Annotations["volume.beta.kubernetes.io/storage-provisioner"])
	claim.Ours = provisioner == driver.Name || claim.Class != nil && claim.Class.Provisioner == driver.Name
	return claim
}

// OurClaims returns the driver's claims in a namespace, or with "" in all.
func (c *Cluster) OurClaims(namespace string) (claims []Claim) {
	for i := range c.Claims {
		claim := c.Describe(&c.Claims[i])
		if claim.Ours && (namespace == "" || claim.Namespace == namespace) {
			claims = append(claims, claim)
		}
	}
	return claims
}

// ProvisionedName returns the name that the provisioner gives a claim's volume.
func ProvisionedName(pvc *core.PersistentVolumeClaim) string { return "pvc-" + string(pvc.UID) }

// boundClaim returns the claim that a PersistentVolume serves, or nil. One of the same name may be a new one, on another volume.
func (c *Cluster) boundClaim(pv *core.PersistentVolume) *core.PersistentVolumeClaim {
	pvc := c.claims[claimName(pv)]
	if pvc == nil || pvc.UID != pv.Spec.ClaimRef.UID || pvc.Spec.VolumeName != pv.Name {
		return nil
	}
	return pvc
}

// claimName returns "namespace/name" of the claim that a PersistentVolume names, or "".
func claimName(pv *core.PersistentVolume) string {
	if pv.Spec.ClaimRef == nil {
		return ""
	}
	return pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name
}

// claimsOfPod returns "namespace/name" of each.
func claimsOfPod(pod *core.Pod) (names []string) {
	for _, one := range pod.Spec.Volumes {
		if one.PersistentVolumeClaim != nil {
			names = append(names, pod.Namespace+"/"+one.PersistentVolumeClaim.ClaimName)
		} else if one.Ephemeral != nil {
			names = append(names, pod.Namespace+"/"+pod.Name+"-"+one.Name)
		}
	}
	return names
}

// hasMounts reports whether a pod has got past mounting its volumes, and has not ended.
func hasMounts(pod *core.Pod) bool {
	if pod.Status.Phase != core.PodPending {
		return pod.Status.Phase != core.PodSucceeded && pod.Status.Phase != core.PodFailed
	}
	started := func(s core.ContainerStatus) bool { return s.State.Running != nil || s.State.Terminated != nil }
	hasSandbox := func(c core.PodCondition) bool {
		return c.Type == core.PodReadyToStartContainers && c.Status == core.ConditionTrue
	}
	return slices.ContainsFunc(pod.Status.InitContainerStatuses, started) || slices.ContainsFunc(pod.Status.ContainerStatuses, started) ||
		slices.ContainsFunc(pod.Status.Conditions, hasSandbox)
}

// checkUnused fails if a pod that runs has a PersistentVolume mounted. A dead node's pods only seem to run.
func (c *Cluster) checkUnused(pv *core.PersistentVolume) error {
	if c.boundClaim(pv) == nil {
		return nil
	}
	for _, pod := range c.users[claimName(pv)] {
		if hasMounts(pod) && !c.dead(pod.Spec.NodeName) {
			return fmt.Errorf("the running pod %s/%s has it mounted: save what it can still read, and stop it first", pod.Namespace, pod.Name)
		}
	}
	return nil
}

func poolOfClass(class *storage.StorageClass) string {
	return cmp.Or(pool.CleanName(class.Parameters[driver.PoolParameter]), pool.DefaultName)
}

// AllowsExpansion reports whether a class's claims may grow.
func AllowsExpansion(class *storage.StorageClass) bool {
	return class.AllowVolumeExpansion != nil && *class.AllowVolumeExpansion
}

// ExpansionFix returns the command that lets a class's claims grow.
func ExpansionFix(class *storage.StorageClass) string {
	return "kubectl patch storageclass " + class.Name + ` -p '{"allowVolumeExpansion":true}'`
}

// ResizeError returns why a claim's growth is stuck, or "".
func ResizeError(pvc *core.PersistentVolumeClaim) string {
	for _, condition := range pvc.Status.Conditions {
		if condition.Type == core.PersistentVolumeClaimControllerResizeError || condition.Type == core.PersistentVolumeClaimNodeResizeError {
			// What comes before the node's name is the sidecar's wrapping and the volume's id.
			if _, said, ok := strings.Cut(condition.Message, `" on node `); ok {
				return "on node " + said
			}
			return condition.Message
		}
	}
	return ""
}

// Growth describes a growth that has not ended, or returns "".
func (c *Cluster) Growth(claim Claim) (state string, stuck bool) {
	request := claim.Spec.Resources.Requests.Storage()
	if claim.Status.Phase != core.ClaimBound || request.Value() <= autogrow.Capacity(claim.PersistentVolumeClaim) {
		return "", false
	}
	switch reason := ResizeError(claim.PersistentVolumeClaim); {
	case reason != "":
		return fmt.Sprintf("stuck growing to %s: %s", request, reason), true
	case !c.Answers(claim.Node) && c.Doubt(claim.Node) == "":
		return fmt.Sprintf("stuck growing to %s: node %q is not connected", request, claim.Node), true
	case claim.Status.AllocatedResourceStatuses[core.ResourceStorage] == core.PersistentVolumeClaimNodeResizePending:
		return fmt.Sprintf("growing to %s when kubelet next mounts or syncs it", request), false
	}
	return fmt.Sprintf("growing to %s", request), false
}

// Rough prints a size to about three digits.
func Rough(bytes int64) string {
	value, unit := float64(bytes), ""
	for _, next := range []string{"Ki", "Mi", "Gi", "Ti", "Pi"} {
		if value < 1024 {
			break
		}
		value, unit = value/1024, next
	}
	decimals := 1
	if value >= 100 {
		decimals = 0
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', decimals, 64), ".0") + unit
}
