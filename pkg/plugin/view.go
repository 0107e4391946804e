package plugin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// view is as much of the cluster as the user may read.
type view struct {
	claims  []core.PersistentVolumeClaim
	pvs     map[string]*core.PersistentVolume
	classes map[string]*storage.StorageClass
	// nodes is nil if the controller could not be asked.
	nodes map[string]*router.NodeStatus
	// stored holds the volumes on the nodes' disks by id, and named holds them by the name of their PersistentVolume.
	stored, named map[string]*stored
	// copies holds the copies that are under way, by the name of what they make.
	copies map[string]volume.Copy
	// unchecked says what could not be read, and why.
	unchecked []string
}

// stored is a volume on a disk.
type stored struct {
	router.VolumeStatus
	Node string `json:"node"`
}

func (s *session) load(ctx context.Context, namespace string) (*view, error) {
	v := &view{pvs: map[string]*core.PersistentVolume{}, classes: map[string]*storage.StorageClass{}, stored: map[string]*stored{}, named: map[string]*stored{}}
	var (
		reading                            sync.WaitGroup
		claimErr, pvErr, classErr, nodeErr error
	)
	reading.Go(func() {
		list, err := s.client.CoreV1().PersistentVolumeClaims(namespace).List(ctx, meta.ListOptions{})
		v.claims, claimErr = list.Items, err
	})
	reading.Go(func() {
		list, err := s.client.CoreV1().PersistentVolumes().List(ctx, meta.ListOptions{})
		v.pvs, pvErr = byName(list.Items), err
	})
	reading.Go(func() {
		list, err := s.client.StorageV1().StorageClasses().List(ctx, meta.ListOptions{})
		v.classes, classErr = byName(list.Items), err
	})
	reading.Go(func() {
		var statuses []router.NodeStatus
		if statuses, nodeErr = s.nodeStatuses(ctx); nodeErr == nil {
			v.index(statuses)
		}
	})
	reading.Wait()
	v.miss("PersistentVolumes", pvErr)
	v.miss("storage classes", classErr)
	v.miss("the nodes' pools and volumes, which takes pods/portforward in "+s.driverNamespace, nodeErr)
	return v, claimErr
}

// loadAll is for the commands that must not act on part of the truth.
func (s *session) loadAll(ctx context.Context) (*view, error) {
	v, err := s.load(ctx, meta.NamespaceAll)
	if err == nil && len(v.unchecked) > 0 {
		err = fmt.Errorf("cannot read %s", strings.Join(v.unchecked, "; nor "))
	}
	return v, err
}

func (v *view) miss(what string, err error) {
	if err != nil {
		v.unchecked = append(v.unchecked, fmt.Sprintf("%s (%v)", what, err))
	}
}

func (s *session) noteUnchecked(v *view) {
	for _, what := range v.unchecked {
		s.notef("Could not check %s.", what)
	}
}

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

func (v *view) index(statuses []router.NodeStatus) {
	v.nodes, v.copies = map[string]*router.NodeStatus{}, map[string]volume.Copy{}
	for i, node := range statuses {
		v.nodes[node.Name] = &statuses[i]
		for _, one := range node.Copies {
			v.copies[one.Name] = one
		}
		for _, one := range node.Volumes {
			v.stored[one.ID] = &stored{one, node.Name}
			v.named[one.Name] = v.stored[one.ID]
		}
	}
}

// answers reports whether a node has told all that it holds.
func (v *view) answers(node string) bool {
	status := v.nodes[node]
	return status != nil && status.Connected && status.Error == ""
}

func (v *view) pool(node, name string) *router.PoolStatus {
	if status := v.nodes[node]; status != nil {
		if i := slices.IndexFunc(status.Pools, func(p router.PoolStatus) bool { return p.Name == name }); i >= 0 {
			return &status.Pools[i]
		}
	}
	return nil
}

// nodeOf returns the node that a PersistentVolume names.
func (v *view) nodeOf(pv *core.PersistentVolume) string {
	if pv == nil || pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return ""
	}
	for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
		for _, match := range term.MatchExpressions {
			if match.Key == driver.TopologyKey && len(match.Values) > 0 {
				return v.nodeWith(match.Values[0])
			}
		}
	}
	return ""
}

// nodeWith undoes the shortening of a long name, where it can.
func (v *view) nodeWith(topologyValue string) string {
	if v.nodes[topologyValue] == nil {
		for name := range v.nodes {
			if driver.TopologyValue(name) == topologyValue {
				return name
			}
		}
	}
	return topologyValue
}

// claim is a claim of ours with all that is known of it. Each pointer but the first may be nil.
type claim struct {
	*core.PersistentVolumeClaim
	class  *storage.StorageClass
	stored *stored
	node   string
}

func (v *view) describe(pvc *core.PersistentVolumeClaim) (c claim, ours bool) {
	c = claim{PersistentVolumeClaim: pvc, class: v.classes[autogrow.ClassName(pvc)], node: pvc.Annotations["volume.kubernetes.io/selected-node"]}
	if pv := v.pvs[pvc.Spec.VolumeName]; pv != nil {
		var id volume.ID
		id, ours = autogrow.VolumeID(pv)
		c.node, c.stored = v.nodeOf(pv), v.stored[id.String()]
		return c, ours
	}
	if c.stored = v.named[pvc.Spec.VolumeName]; c.stored != nil {
		c.node = c.stored.Node
	}
	provisioner := cmp.Or(pvc.Annotations["volume.kubernetes.io/storage-provisioner"], pvc.Annotations["volume.beta.kubernetes.io/storage-provisioner"])
	return c, provisioner == driver.Name || c.class != nil && c.class.Provisioner == driver.Name
}

func (v *view) ours() (claims []claim) {
	for i := range v.claims {
		if c, ours := v.describe(&v.claims[i]); ours {
			claims = append(claims, c)
		}
	}
	return claims
}

// provisionedName returns the name that the provisioner gives a claim's volume.
func provisionedName(pvc *core.PersistentVolumeClaim) string { return "pvc-" + string(pvc.UID) }

func (c claim) String() string { return c.Namespace + "/" + c.Name }

func poolOfClass(class *storage.StorageClass) string {
	return cmp.Or(pool.CleanName(class.Parameters[driver.PoolParameter]), pool.DefaultName)
}

// resizeError returns why a claim's growth is stuck, or "".
func resizeError(pvc *core.PersistentVolumeClaim) string {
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

// growth describes a growth that has not ended, or returns "".
func (v *view) growth(c claim) (state string, stuck bool) {
	request := c.Spec.Resources.Requests.Storage()
	if c.Status.Phase != core.ClaimBound || request.Value() <= autogrow.Capacity(c.PersistentVolumeClaim) {
		return "", false
	}
	switch reason := resizeError(c.PersistentVolumeClaim); {
	case reason != "":
		return fmt.Sprintf("stuck growing to %s: %s", request, reason), true
	case v.nodes != nil && !v.answers(c.node):
		return fmt.Sprintf("stuck growing to %s: node %q is not connected", request, c.node), true
	case c.Status.AllocatedResourceStatuses[core.ResourceStorage] == core.PersistentVolumeClaimNodeResizePending:
		return fmt.Sprintf("growing to %s when kubelet next mounts or syncs it", request), false
	}
	return fmt.Sprintf("growing to %s", request), false
}
