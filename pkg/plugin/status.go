package plugin

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// Status is the result of `status`. Sizes are bytes.
type Status struct {
	Pools     []PoolStatus     `json:"pools"`
	Claims    []ClaimStatus    `json:"claims"`
	Snapshots []SnapshotStatus `json:"snapshots"`
	Unchecked []string         `json:"unchecked,omitempty"`
}

// PoolStatus is one pool, or with no name a node that gave no answer.
type PoolStatus struct {
	Node string `json:"node"`
	router.PoolStatus
}

// ClaimStatus is one claim.
type ClaimStatus struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Class     string `json:"class"`
	Volume    string `json:"volume,omitempty"`
	Node      string `json:"node,omitempty"`
	Pool      string `json:"pool,omitempty"`
	Content   string `json:"content,omitempty"`
	Size      int64  `json:"size"`
	Requested int64  `json:"requested"`
	Used      *int64 `json:"used,omitempty"`
	Available *int64 `json:"available,omitempty"`
	Limit     int64  `json:"limit,omitempty"`
	// Copy is the restore or clone that is making its volume.
	Copy *volume.Copy `json:"copy,omitempty"`
	// Notes say what is under way or wrong. Trouble says that something is wrong.
	Notes   []string `json:"notes,omitempty"`
	Trouble bool     `json:"trouble,omitempty"`
}

func (s *session) statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "status", Short: "Show the pools, how full each claim is, and the snapshots", Args: cobra.NoArgs,
		RunE: s.running(s.status),
	}
	s.offerAllNamespaces(cmd)
	s.offerOutput(cmd)
	return cmd
}

func (s *session) status(ctx context.Context, _ []string) error {
	cluster, err := s.load(ctx)
	if err != nil {
		return err
	}
	status := statusOf(cluster)
	status.Snapshots = snapshotsOf(cluster, s.namespace)
	err = show(s, status, func() {
		s.printPools(status.Pools)
		s.printClaims(status.Claims)
		s.printSnapshots(status.Snapshots)
		s.noteUnchecked(cluster)
	})
	if err == nil && len(status.Unchecked) > 0 {
		return ErrFindings
	}
	return err
}

func statusOf(cluster *repair.Cluster) Status {
	status := Status{Pools: []PoolStatus{}, Claims: []ClaimStatus{}, Unchecked: cluster.Unchecked()}
	for _, name := range slices.Sorted(maps.Keys(cluster.Storage)) {
		if !cluster.Answers(name) {
			status.Pools = append(status.Pools, PoolStatus{name, router.PoolStatus{Error: cmp.Or(cluster.Storage[name].Error, cluster.Doubt(name), "the node is not connected")}})
			continue
		}
		for _, p := range cluster.Storage[name].Pools {
			status.Pools = append(status.Pools, PoolStatus{name, p})
		}
	}
	for _, c := range cluster.OurClaims("") {
		status.Claims = append(status.Claims, claimStatus(cluster, c))
	}
	return status
}

func claimStatus(cluster *repair.Cluster, c repair.Claim) ClaimStatus {
	pvc := c.PersistentVolumeClaim
	status := ClaimStatus{
		Namespace: c.Namespace, Name: c.Name, Class: autogrow.ClassName(pvc), Volume: c.Spec.VolumeName, Node: c.Node,
		Size: autogrow.Capacity(pvc), Requested: autogrow.Request(pvc),
	}
	note := func(text string, trouble bool) {
		status.Notes, status.Trouble = append(status.Notes, text), status.Trouble || trouble
	}
	if progress, copying := cluster.Copies[repair.ProvisionedName(pvc)]; copying {
		status.Copy = &progress
		note(describeCopy(progress), false)
	} else if c.Status.Phase != core.ClaimBound {
		note(strings.ToLower(string(c.Status.Phase)), c.Status.Phase == core.ClaimLost)
	}
	if growth, stuck := cluster.Growth(c); growth != "" {
		note(growth, stuck)
	}
	switch {
	case c.Volume != nil:
		status.Pool, status.Content, status.Used, status.Available = c.Volume.Pool, c.Volume.Content, c.Volume.Used, c.Volume.Available
		for _, finding := range c.Volume.Findings {
			note(finding.Message, true)
		}
	case c.Status.Phase != core.ClaimBound:
	case cluster.Doubt(c.Node) != "" || !cluster.Read(repair.PVs):
		note("unknown", false)
	default:
		note("its volume is out of reach", true)
	}
	switch settings, err := autogrow.SettingsOf(pvc, c.Class); {
	case err != nil:
		note(err.Error(), true)
	case settings.Limit == 0:
	case settings.HeldBy(pvc) != nil:
		note("not grown automatically: "+settings.HeldBy(pvc).Name+" applies its size", false)
	default:
		if status.Limit = settings.Limit; status.Size >= status.Limit {
			note("at its limit", false)
		}
	}
	return status
}

func (s *session) printPools(pools []PoolStatus) {
	if len(pools) == 0 {
		return
	}
	var rows []row
	for _, p := range pools {
		figures := []string{repair.Rough(p.Size), repair.Rough(p.Promised), repair.Rough(p.Used), repair.Rough(p.Free)}
		if p.Error != "" {
			figures = []string{"-", "-", "-", "-"}
		}
		trouble := cmp.Or(p.Error, p.Danger)
		rows = append(rows, row{slices.Concat([]string{p.Node, cmp.Or(p.Name, "-")}, figures, []string{cmp.Or(trouble, "ok")}), trouble != ""})
	}
	s.table([]string{"NODE", "POOL", "SIZE", "PROMISED", "USED", "FREE", "STATE"}, rows)
	s.sayf("")
}

func (s *session) printClaims(claims []ClaimStatus) {
	if len(claims) == 0 {
		s.notef("There are no headroom claims in %s.", cmp.Or(s.namespace, "any namespace"))
		return
	}
	columns := func(namespace string, usual, wide []string, last string) []string {
		if s.allNamespaces {
			usual = append([]string{namespace}, usual...)
		}
		if s.output == "wide" {
			usual = append(usual, wide...)
		}
		return append(usual, last)
	}
	var rows []row
	for _, c := range claims {
		usage, limit, share := "-", "-", 0.0
		if c.Used != nil && c.Available != nil {
			share = float64(*c.Used) / float64(max(*c.Used+*c.Available, 1))
			usage = bar(share)
		}
		if c.Limit > 0 {
			limit = size.Format(c.Limit)
		}
		rows = append(rows, row{columns(c.Namespace,
			[]string{c.Name, cmp.Or(c.Node, "-"), size.Format(cmp.Or(c.Size, c.Requested)), usage, limit},
			[]string{c.Class, cmp.Or(c.Pool, "-"), cmp.Or(c.Content, "-"), cmp.Or(c.Volume, "-")},
			cmp.Or(strings.Join(c.Notes, "; "), "ok")), c.Trouble || share >= 0.9})
	}
	s.table(columns("NAMESPACE", []string{"CLAIM", "NODE", "SIZE", "USED", "LIMIT"}, []string{"CLASS", "POOL", "CONTENT", "VOLUME"}, "STATE"), rows)
}
