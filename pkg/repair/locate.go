package repair

import (
	"fmt"
	"slices"

	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// verdict is what is known of the data that an id names.
type verdict int

const (
	// unknown means that its node may be alive, and has not said what it holds.
	unknown verdict = iota
	present
	// moved means that another node has it.
	moved
	// gone means that its open pool does not have it.
	gone
	// poolUnopened means that it may be in a pool of its node that has not opened.
	poolUnopened
	// poolAbsent means that its node has no such pool. The disk may be lost, or only left out of the values.
	poolAbsent
	nodeDead
)

// location is a verdict on an id, and the reason for it.
type location struct {
	id      volume.ID
	node    string
	verdict verdict
	reason  string
}

func (c *Cluster) locate(id volume.ID, node string) location {
	at := location{id: id, node: node}
	holder := c.holders[onDisk(id.String())]
	isItsPool := func(p router.PoolStatus) bool { return p.ID == id.Pool && p.Error == "" }
	switch {
	case c.Volumes[id.String()] != nil || c.Snapshots[id.String()] != nil:
		at.verdict = present
	// While its own node is only silent, what another has may be an old copy.
	case holder != "" && (c.Answers(node) || c.dead(node)):
		at.verdict, at.reason = moved, fmt.Sprintf("its %s is now on node %q: run `kubectl headroom adopt %[2]s`", id.Kind(), holder)
	case c.dead(node):
		at.verdict, at.reason = nodeDead, "its node is not connected: "+c.absence(node)
	case !c.Answers(node):
		at.reason = c.silence(node)
	case slices.ContainsFunc(c.pools(node), isItsPool):
		at.verdict, at.reason = gone, fmt.Sprintf("its %s is not in its pool", id.Kind())
	case c.unopened(node) != "":
		at.verdict, at.reason = poolUnopened, fmt.Sprintf("it may be in the pool %q, which has not opened", c.unopened(node))
	default:
		at.verdict, at.reason = poolAbsent, "its pool is not on its node"
	}
	return at
}

// silence says why a node that is not dead has told nothing.
func (c *Cluster) silence(node string) string {
	switch {
	case !c.Down(node):
		return "its node is Ready, or at least its kubelet reports, and only the driver does not answer"
	case c.connected(node):
		return "its node is connected, and does not answer"
	}
	return "its node may be connected: " + c.Doubt(node)
}

// possibleHolder describes a live node that cannot tell all that it holds, or returns "". A disk may have moved there.
func (c *Cluster) possibleHolder() string {
	for _, name := range append(c.expectedNodes(), sortedKeys(c.Storage)...) {
		switch {
		case c.dead(name):
		case !c.Answers(name):
			return fmt.Sprintf("node %q, which does not answer", name)
		case c.unopened(name) != "":
			return fmt.Sprintf("node %q, whose pool %q has not opened", name, c.unopened(name))
		}
	}
	return ""
}
