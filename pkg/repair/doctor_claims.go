package repair

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/size"
)

// deletionTime is more than the deletion of a volume takes when nothing stands in its way.
const deletionTime = 2 * time.Minute

func (d *doctor) checkPVs() {
	for _, name := range sortedKeys(d.pvs) {
		pv, object := d.pvs[name], "pv/"+name
		if saved := savedIn(pv); saved != nil {
			id, _ := autogrow.VolumeID(saved)
			d.find("AdoptInterrupted", object, "it holds the definition of pv/"+saved.Name+", whose replacement has not finished",
				"kubectl headroom adopt "+d.nodeOf(id, saved))
		}
		id, ours := autogrow.VolumeID(pv)
		if !ours {
			continue
		}
		at := d.locate(id, d.nodeOf(id, pv))
		if beingDeleted(pv) {
			d.checkDeletion(pv, at)
		}
		pvc := d.claims[claimName(pv)]
		if pvc != nil && pv.Spec.ClaimRef.UID == "" && pvc.Spec.VolumeName != "" && pvc.Spec.VolumeName != name {
			d.find("ClaimBoundElsewhere", object, fmt.Sprintf("it waits for the claim %s, which is bound to pv/%s and so lacks this data", claimName(pv), pvc.Spec.VolumeName),
				fmt.Sprintf("make that claim again to fit this volume, or run `kubectl headroom adopt %s %s --claim NAMESPACE/NAME`", at.node, id))
		}
	}
}

func (d *doctor) checkDeletion(pv *core.PersistentVolume, at location) {
	var age time.Duration
	if released := pv.Status.LastPhaseTransitionTime; released != nil {
		age = d.Now.Sub(released.Time)
	}
	switch {
	case at.verdict != present && at.verdict != gone && d.Doubt(at.node) == "":
		d.find("StuckDeletion", "pv/"+pv.Name, "it is released and cannot be deleted: "+at.reason, remedy(at))
	case age > deletionTime:
		d.find("StuckDeletion", "pv/"+pv.Name, "it was released "+duration.HumanDuration(age)+" ago, and has not been deleted", "`kubectl describe pv "+pv.Name+"` says why")
	}
}

// remedy names first what keeps the data.
func remedy(at location) string {
	switch at.verdict {
	case gone:
		return "restore it from a backup; `kubectl headroom orphans` can remove its claim"
	case poolAbsent:
		return fmt.Sprintf("put the pool back in the chart's values; only if its disk is gone for good, run `kubectl headroom retire %s --lost-pool %s`", at.node, at.id.Pool)
	case poolUnopened:
		return "wait for that pool, or repair it"
	case unknown, nodeDead:
		return "bring back its node and the driver on it"
	}
	return ""
}

func (d *doctor) checkClaims() {
	for _, c := range d.OurClaims(d.namespace) {
		object := "pvc " + c.String()
		if growth, stuck := d.Growth(c); stuck {
			d.find("StuckResize", object, growth, fmt.Sprintf("remove the cause, or take the request back with `kubectl headroom -n %s resize pvc/%s %s`",
				c.Namespace, c.Name, size.Format(autogrow.Capacity(c.PersistentVolumeClaim))))
		}
		if _, err := autogrow.SettingsOf(c.PersistentVolumeClaim, c.Class); err != nil {
			d.find("BadAnnotation", object, err.Error(), "")
		}
		if c.Volume != nil {
			for _, finding := range c.Volume.Findings {
				d.find(string(finding.Reason), object, finding.Message, "")
			}
		}
		if c.Status.Phase == core.ClaimLost {
			d.find("ClaimLost", object, "its PersistentVolume is gone, so no new pod can use it", "if `kubectl headroom orphans` lists its volume, run `kubectl headroom adopt` on that node")
		}
		id, hasPV := autogrow.VolumeID(d.pvs[c.Spec.VolumeName])
		if !hasPV {
			continue
		}
		switch at := d.locate(id, c.Node); at.verdict {
		case gone, moved:
			d.find("VolumeMissing", object, at.reason, remedy(at))
		case poolAbsent, poolUnopened:
			d.find("PoolUnavailable", object, at.reason, remedy(at))
		}
	}
}

// checkLimits sums over every namespace, since pools are shared.
func (d *doctor) checkLimits() {
	type place struct{ node, pool string }
	allowed := map[place]int64{}
	for _, c := range d.OurClaims("") {
		settings, _ := autogrow.SettingsOf(c.PersistentVolumeClaim, c.Class)
		if c.Volume != nil && settings.HeldBy(c) == nil {
			allowed[place{c.Volume.Node, c.Volume.Pool}] += max(0, settings.Limit-c.Volume.Size)
		}
	}
	for _, at := range slices.SortedFunc(maps.Keys(allowed), func(a, b place) int { return cmp.Or(cmp.Compare(a.node, b.node), cmp.Compare(a.pool, b.pool)) }) {
		if free := d.Pool(at.node, at.pool).Free; allowed[at] > free {
			d.find("LimitsAbovePool", fmt.Sprintf("pool %q on node/%s", at.pool, at.node),
				fmt.Sprintf("its claims' limits allow %s of growth, and it has %s", Rough(allowed[at]), Rough(free)),
				"add space to it, or lower "+autogrow.LimitAnnotation)
		}
	}
}

// checkPods finds a pending pod that a claim ties to a node which cannot take it.
func (d *doctor) checkPods() {
	claims := map[string]Claim{}
	for _, c := range d.OurClaims(d.namespace) {
		claims[c.String()] = c
	}
	for i, pod := range d.Pods {
		var (
			anchor  Claim
			waiting []Claim
		)
		for _, name := range claimsOfPod(&d.Pods[i]) {
			c, ours := claims[name]
			if ours && c.Status.Phase == core.ClaimBound {
				anchor = c
			} else if ours && c.Class != nil {
				waiting = append(waiting, c)
			}
		}
		if pod.Status.Phase != core.PodPending || !anchor.Ours {
			continue
		}
		object, tie := "pod "+pod.Namespace+"/"+pod.Name, fmt.Sprintf("its claim %s ties it to node %q", anchor.Name, anchor.Node)
		if node := d.nodes[anchor.Node]; node != nil && node.Spec.Unschedulable && pod.Spec.NodeName == "" {
			d.find("NodeCordoned", object, tie+", which is cordoned", "kubectl uncordon "+anchor.Node)
		}
		if misfits := d.misfits(anchor.Node, waiting); len(misfits) > 0 {
			d.find("SplitPod", object, tie+", where "+strings.Join(misfits, ", and "),
				fmt.Sprintf("add space there; or, if %s holds nothing that you need, delete it and the pod so that all are placed afresh", anchor.Name))
		}
	}
}

func (d *doctor) misfits(node string, waiting []Claim) (misfits []string) {
	if !d.Answers(node) {
		return nil
	}
	taken := map[string]int64{}
	for _, c := range waiting {
		name, request := poolOfClass(c.Class), autogrow.Request(c.PersistentVolumeClaim)
		made := ProvisionedName(c.PersistentVolumeClaim)
		// A pool that is not open has no figures, and a volume that has been begun has its room.
		if _, copying := d.Copies[made]; copying || d.named[made] != nil || d.Pool(node, name).Error != "" {
			continue
		}
		room := max(0, d.Pool(node, name).FreeForNew-taken[name])
		taken[name] += request
		if request > room {
			misfits = append(misfits, fmt.Sprintf("%s needs %s and pool %q has %s", c.Name, Rough(request), name, Rough(room)))
		}
	}
	return misfits
}
