package repair

import (
	"fmt"
	"slices"
)

// Retire plans `retire`. Naming a dead node says that it is gone. lostPools has the ids of pools whose disks the operator knows to be gone.
func (c *Cluster) Retire(node string, lostPools []string) (Plan, error) {
	found, err := c.Orphans()
	if err != nil {
		return nil, err
	}
	if err := c.checkKnown(node); err != nil {
		return nil, err
	}
	// Snapshots come first, because one that is being taken holds its claim.
	lost := slices.DeleteFunc(append(found.SnapshotContents, found.PersistentVolumes...), func(one Stranded) bool { return !sameNode(one.Node, node) })
	if len(lost) == 0 {
		return nil, fmt.Errorf("node %q has no volume or snapshot that is out of reach, so there is nothing to retire", node)
	}
	for _, id := range lostPools {
		if !slices.ContainsFunc(lost, func(one Stranded) bool { return one.Pool == id }) {
			return nil, fmt.Errorf("--lost-pool %q: nothing of node %q is stranded in a pool with that id; `kubectl headroom orphans` shows the ids", id, node)
		}
	}
	var plan Plan
	for _, one := range lost {
		declared := slices.Contains(lostPools, one.Pool)
		// A node can lose one disk and keep another.
		if len(lostPools) > 0 && !declared {
			continue
		}
		err := c.checkReleasable(one)
		if err == nil && !declared {
			err = c.checkLossIsPlain(one)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", one, err)
		}
		plan = append(plan, c.release(one))
	}
	return plan, nil
}

// checkReleasable has the refusals that nothing overrides.
func (c *Cluster) checkReleasable(one Stranded) error {
	switch {
	case one.at.verdict == moved:
		return fmt.Errorf("its data is reachable: %s", one.Reason)
	case one.at.verdict == unknown:
		return fmt.Errorf("its data may be reachable, as %s: see `kubectl headroom doctor`", one.Reason)
	case one.at.verdict == poolUnopened:
		return fmt.Errorf("%s: bring that pool back, or if its disk is gone, replace the disk or take the pool out of the values", one.Reason)
	case one.pv != nil:
		return c.checkUnused(one.pv)
	}
	return nil
}

// checkLossIsPlain has the refusals that --lost-pool overrides.
func (c *Cluster) checkLossIsPlain(one Stranded) error {
	flag := "if its disk is gone for good, pass --lost-pool " + one.Pool
	switch holder := c.possibleHolder(); {
	case one.at.verdict == poolAbsent:
		return fmt.Errorf("%s, which is connected: if the pool was left out of the values, put it back; %s", one.Reason, flag)
	case one.at.verdict == nodeDead && holder != "":
		return fmt.Errorf("its disk may have moved to %s: repair that; or %s", holder, flag)
	}
	return nil
}
