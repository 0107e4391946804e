package autogrow

import (
	"context"
	"fmt"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// VolumeID returns the id of a PersistentVolume, which may be nil, if it is the driver's.
func VolumeID(pv *core.PersistentVolume) (volume.ID, bool) {
	if pv == nil || pv.Spec.CSI == nil || pv.Spec.CSI.Driver != driver.Name {
		return volume.ID{}, false
	}
	id, err := volume.ParseID(pv.Spec.CSI.VolumeHandle)
	return id, err == nil
}

// Request returns the bytes that a claim asks for.
func Request(claim *core.PersistentVolumeClaim) int64 {
	return claim.Spec.Resources.Requests.Storage().Value()
}

// Capacity returns the bytes that a claim has.
func Capacity(claim *core.PersistentVolumeClaim) int64 {
	return claim.Status.Capacity.Storage().Value()
}

// ClassName returns the name of a claim's class, or "".
func ClassName(claim *core.PersistentVolumeClaim) string {
	if claim.Spec.StorageClassName == nil {
		return ""
	}
	return *claim.Spec.StorageClassName
}

// Refused reports whether the driver has turned down the claim's present request.
func Refused(claim *core.PersistentVolumeClaim) bool {
	return claim.Status.AllocatedResourceStatuses[core.ResourceStorage] == core.PersistentVolumeClaimControllerResizeInfeasible &&
		claim.Status.AllocatedResources.Storage().Value() == Request(claim)
}

// JustOver returns the request that takes a refused one back. The API accepts only more than the capacity.
func JustOver(capacity int64) int64 { return size.RoundUp(capacity+1, size.MiB) }

// Allowance is the largest request that a namespace's rules allow a claim.
type Allowance struct {
	Most int64
	// Rule names the one that sets Most.
	Rule string
}

// Rules are the quotas and limit ranges of one namespace.
type Rules struct {
	Quotas []core.ResourceQuota
	Ranges []core.LimitRange
}

// ReadRules lists a namespace's rules.
func ReadRules(ctx context.Context, client coreclient.CoreV1Interface, namespace string) (Rules, error) {
	quotas, err := client.ResourceQuotas(namespace).List(ctx, meta.ListOptions{})
	if err != nil {
		return Rules{}, err
	}
	ranges, err := client.LimitRanges(namespace).List(ctx, meta.ListOptions{})
	if err != nil {
		return Rules{}, err
	}
	return Rules{quotas.Items, ranges.Items}, nil
}

// Allow returns a claim's allowance, once other claims of its class have taken that many more bytes.
func (r Rules) Allow(claim *core.PersistentVolumeClaim, taken int64) Allowance {
	allowance := Allowance{Most: size.Max}
	lower := func(most int64, kind, name string) {
		if most < allowance.Most {
			allowance = Allowance{most, fmt.Sprintf("the %s %q", kind, name)}
		}
	}
	// A quota charges a claim for the larger of its request and what was last tried.
	charged := max(Request(claim), claim.Status.AllocatedResources.Storage().Value())
	for _, quota := range r.Quotas {
		for _, name := range []core.ResourceName{core.ResourceRequestsStorage, core.ResourceName(ClassName(claim) + ".storageclass.storage.k8s.io/requests.storage")} {
			if hard, ok := quota.Status.Hard[name]; ok {
				used := quota.Status.Used[name]
				lower(charged+max(0, hard.Value()-used.Value()-taken), "ResourceQuota", quota.Name)
			}
		}
	}
	for _, limitRange := range r.Ranges {
		for _, limit := range limitRange.Spec.Limits {
			if most, ok := limit.Max[core.ResourceStorage]; ok && limit.Type == core.LimitTypePersistentVolumeClaim {
				lower(most.Value(), "LimitRange", limitRange.Name)
			}
		}
	}
	return allowance
}
