package plugin

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// SnapshotStatus is one snapshot on a node's disk, or one that is being taken.
type SnapshotStatus struct {
	Node string `json:"node"`
	router.SnapshotStatus
	// Of is the claim that last had its source, while that source exists.
	Of   string       `json:"of,omitempty"`
	Copy *volume.Copy `json:"copy,omitempty"`
}

func describeCopy(c volume.Copy) string {
	if c.Total == 0 {
		return "copying"
	}
	return fmt.Sprintf("copying, %d%% of %s", c.Percent(), repair.Rough(c.Total))
}

// snapshotsOf returns those that were taken for a namespace, or all.
func snapshotsOf(cluster *repair.Cluster, namespace string) []SnapshotStatus {
	found := []SnapshotStatus{}
	for name, node := range cluster.Storage {
		listed := slices.Clone(node.Snapshots)
		for _, c := range node.Copies {
			if c.Snapshot && !slices.ContainsFunc(listed, func(s router.SnapshotStatus) bool { return s.Name == c.Name }) {
				listed = append(listed, router.SnapshotStatus{Name: c.Name, Claim: c.Claim, Source: c.Source})
			}
		}
		for _, one := range listed {
			status := SnapshotStatus{Node: name, SnapshotStatus: one}
			if source := cluster.Volumes[one.Source]; source != nil {
				status.Of, status.Pool, status.Size = source.Claim, source.Pool, cmp.Or(one.Size, source.Size)
			}
			if progress, copying := cluster.Copies[one.Name]; copying && !one.Ready {
				status.Copy = &progress
			}
			if namespace == "" || strings.HasPrefix(one.Claim, namespace+"/") {
				found = append(found, status)
			}
		}
	}
	slices.SortFunc(found, func(a, b SnapshotStatus) int {
		return cmp.Or(cmp.Compare(a.Claim, b.Claim), cmp.Compare(a.Name, b.Name))
	})
	return found
}

func (s *session) printSnapshots(snapshots []SnapshotStatus) {
	if len(snapshots) == 0 {
		return
	}
	header, local := []string{"SNAPSHOT", "OF", "NODE", "POOL", "SIZE", "AGE", "STATE"}, func(name string) string { return strings.TrimPrefix(name, s.namespace+"/") }
	var rows []row
	for _, one := range snapshots {
		age, state := "-", cmp.Or(one.Problem, "its copy has stopped: see the node's log")
		if !one.Taken.IsZero() {
			age = duration.HumanDuration(time.Since(one.Taken))
		}
		if one.Ready {
			state = "ready"
		} else if one.Copy != nil {
			state = describeCopy(*one.Copy)
		}
		cells := []string{cmp.Or(local(one.Claim), one.Name), cmp.Or(local(one.Of), "-"), one.Node, one.Pool, size.Format(one.Size), age, state}
		rows = append(rows, row{cells, !one.Ready && one.Copy == nil})
	}
	s.sayf("")
	s.table(header, rows)
}
