package repair

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// Replica is what one controller pod said.
type Replica struct {
	Pod, Node string
	// Error says why it gave no answer.
	Error  string
	Uptime time.Duration
	Nodes  []router.NodeStatus
}

// merge takes, for each node, the account of the replica that knows most.
func merge(replicas []Replica) (merged map[string]*router.NodeStatus) {
	for _, replica := range replicas {
		if replica.Error != "" {
			continue
		}
		if merged == nil {
			merged = map[string]*router.NodeStatus{}
		}
		for i, node := range replica.Nodes {
			if known := merged[node.Name]; known == nil || knowsMore(node, *known) {
				merged[node.Name] = &replica.Nodes[i]
			}
		}
	}
	return merged
}

func knowsMore(a, b router.NodeStatus) bool {
	switch {
	case a.Connected != b.Connected:
		return a.Connected
	case a.Connected:
		return a.Error == "" && b.Error != ""
	}
	return a.Since.After(b.Since)
}

// Answers reports whether a node has told all that its open pools hold.
func (c *Cluster) Answers(node string) bool { return c.connected(node) && c.Storage[node].Error == "" }

func (c *Cluster) connected(node string) bool {
	return c.Storage[node] != nil && c.Storage[node].Connected
}

// Pool returns a node's pool, or an empty one if it has none of that name.
func (c *Cluster) Pool(node, name string) router.PoolStatus {
	for _, p := range c.pools(node) {
		if p.Name == name {
			return p
		}
	}
	return router.PoolStatus{}
}

func (c *Cluster) pools(node string) []router.PoolStatus {
	if c.Storage[node] == nil {
		return nil
	}
	return c.Storage[node].Pools
}

// unopened returns the name of a pool whose contents a node cannot tell, or "".
func (c *Cluster) unopened(node string) string {
	for _, p := range c.pools(node) {
		if p.Error != "" {
			return p.Name
		}
	}
	return ""
}

func readiness(node *core.Node) core.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == core.NodeReady {
			return condition
		}
	}
	return core.NodeCondition{}
}

// Down reports whether Kubernetes is known to have lost a node, or to have no such node.
// One that reports itself as not ready still has a kubelet, and its pods may run.
func (s State) Down(name string) bool {
	for i := range s.Nodes {
		if s.Nodes[i].Name == name {
			return readiness(&s.Nodes[i]).Status == core.ConditionUnknown
		}
	}
	return s.Read(Nodes)
}

// Doubt says why a node that no replica has may be connected all the same, or returns "".
func (c *Cluster) Doubt(node string) string {
	if c.connected(node) {
		return ""
	}
	doubt := "no controller answered"
	for _, replica := range c.Replicas {
		switch {
		case replica.Error != "" && replica.Node != node && !c.Down(replica.Node):
			return fmt.Sprintf("the controller %s did not answer", replica.Pod)
		case replica.Error != "":
		case replica.Uptime > router.GatherTime:
			doubt = ""
		case doubt != "":
			doubt = fmt.Sprintf("the controller %s has only just started, or is of an earlier release", replica.Pod)
		}
	}
	return doubt
}

// dead reports whether neither Kubernetes nor any replica hears from a node.
func (c *Cluster) dead(node string) bool {
	return !c.connected(node) && c.Doubt(node) == "" && c.Down(node)
}

// absence says for how long a node has been away.
func (c *Cluster) absence(name string) string {
	var since time.Time
	if status := c.Storage[name]; status != nil {
		since = status.Since
	}
	node := c.nodes[name]
	if node != nil && since.IsZero() && c.Down(name) {
		since = readiness(node).LastTransitionTime.Time
	}
	switch {
	case !since.IsZero():
		return "it has been away for " + duration.HumanDuration(c.Now.Sub(since))
	case node == nil && c.Read(Nodes):
		return "it is no longer in the cluster"
	}
	return "no running controller has seen it"
}

// nodeOf goes by the id, as the controller does. The affinity, which a static PersistentVolume may lack, names a node that is gone.
func (c *Cluster) nodeOf(id volume.ID, pv *core.PersistentVolume) string {
	if name, known := c.nodeNames[id.Node]; known {
		return name
	}
	if pv != nil && pv.Spec.NodeAffinity != nil && pv.Spec.NodeAffinity.Required != nil {
		for _, term := range pv.Spec.NodeAffinity.Required.NodeSelectorTerms {
			for _, match := range term.MatchExpressions {
				if len(match.Values) > 0 && driver.NodeHashOf(match.Values[0]) == id.Node {
					return match.Values[0]
				}
			}
		}
	}
	// This is the form that a name too long for a label has in a topology.
	return "node_" + id.Node
}

// sameNode also matches the hashed form of a name.
func sameNode(a, b string) bool { return driver.NodeHashOf(a) == driver.NodeHashOf(b) }

// expectedNodes returns those that run the driver, or that something refers to.
func (c *Cluster) expectedNodes() []string {
	byHash := map[string]string{}
	for _, content := range c.Contents {
		if id, ours := content.id(); ours {
			byHash[id.Node] = c.nodeOf(id, nil)
		}
	}
	for i := range c.PVs {
		if id, ours := autogrow.VolumeID(&c.PVs[i]); ours {
			byHash[id.Node] = c.nodeOf(id, &c.PVs[i])
		}
	}
	for _, node := range c.CSINodes {
		if driver.RunsOn(node) {
			byHash[volume.NodeHash(node.Name)] = node.Name
		}
	}
	for name := range c.Storage {
		if c.connected(name) {
			byHash[volume.NodeHash(name)] = name
		}
	}
	var names []string
	for _, name := range byHash {
		names = append(names, name)
	}
	slices.Sort(names)
	return names
}

// Unchecked says what could not be read, and of which nodes it is not known whether they are connected.
func (c *Cluster) Unchecked() (unchecked []string) {
	for _, unread := range c.Unread {
		unchecked = append(unchecked, unread.String())
	}
	return append(unchecked, c.NodesInDoubt()...)
}

// NodesInDoubt names each node that may or may not be connected, with the reason.
func (c *Cluster) NodesInDoubt() (doubts []string) {
	if c.Storage == nil {
		return nil
	}
	for _, name := range c.expectedNodes() {
		if doubt := c.Doubt(name); doubt != "" {
			doubts = append(doubts, fmt.Sprintf("node %q (%s)", name, doubt))
		}
	}
	return doubts
}

// checkComplete keeps a plan from resting on part of the truth.
func (c *Cluster) checkComplete() error {
	var parts []string
	for _, unread := range c.Unread {
		parts = append(parts, unread.String())
	}
	switch {
	case len(parts) == 1:
		return fmt.Errorf("cannot read %s", parts[0])
	case len(parts) > 1:
		return fmt.Errorf("cannot read %s, nor %d more things: this command needs to see the whole cluster", parts[0], len(parts)-1)
	case c.Storage == nil:
		return errors.New("no controller answered: see `kubectl headroom doctor`")
	}
	return nil
}

func (c *Cluster) checkKnown(node string) error {
	known := slices.Concat(c.expectedNodes(), sortedKeys(c.nodes), sortedKeys(c.Storage))
	switch {
	case slices.ContainsFunc(known, func(name string) bool { return sameNode(name, node) }):
		return nil
	case len(known) == 0 || strings.TrimSpace(node) == "":
		return fmt.Errorf("node %q is unknown", node)
	}
	return fmt.Errorf("node %q is unknown: did you mean %q?", node, errs.Nearest(node, known))
}
