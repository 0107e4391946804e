package plugin

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/headroom-csi/headroom/pkg/repair"
)

func (s *session) orphansCommand() *cobra.Command {
	var remove string
	cmd := &cobra.Command{
		Use: "orphans [--delete NAME]", Short: "List volumes and snapshots that nothing refers to, and objects whose data is out of reach", Args: cobra.NoArgs,
		RunE: s.running(func(ctx context.Context, _ []string) error {
			if remove != "" {
				return s.deleteOrphan(ctx, remove)
			}
			return s.orphans(ctx)
		}),
	}
	cmd.Flags().StringVar(&remove, "delete", "", "delete the orphan with this name or id")
	s.offerYes(cmd)
	s.offerOutput(cmd)
	return cmd
}

func (s *session) deleteOrphan(ctx context.Context, name string) error {
	return s.deleteConfirmed(ctx, name, func(c *repair.Cluster) (repair.Plan, error) { return c.DeleteOrphan(name) })
}

func (s *session) orphans(ctx context.Context) error {
	c, err := s.loadAll(ctx)
	if err != nil {
		return err
	}
	found, err := c.Orphans()
	if err != nil {
		return err
	}
	if err := show(s, found, func() { s.printOrphans(found) }); err != nil {
		return err
	}
	if found.Count()+len(found.Unchecked) > 0 {
		return ErrFindings
	}
	return nil
}

func (s *session) printOrphans(found repair.Orphans) {
	var volumes, snapshots []row
	for _, one := range found.Volumes {
		volumes = append(volumes, row{cells: []string{one.Name, one.Node, one.Pool, repair.Rough(one.Size), cmp.Or(one.Claim, "-")}})
	}
	for _, one := range found.Snapshots {
		snapshots = append(snapshots, row{cells: []string{one.Name, one.Node, one.Pool, repair.Rough(one.Size), cmp.Or(one.Claim, "-")}})
	}
	table := func(rows []row, header ...string) {
		if len(rows) > 0 {
			s.table(header, rows)
		}
	}
	table(volumes, "VOLUME", "NODE", "POOL", "SIZE", "LAST CLAIM")
	table(snapshots, "SNAPSHOT", "NODE", "POOL", "SIZE", "TAKEN FOR")
	table(strandedRows(found.PersistentVolumes), "PERSISTENTVOLUME", "NODE", "POOL ID", "CLAIM", "REASON")
	table(strandedRows(found.SnapshotContents), "VOLUMESNAPSHOTCONTENT", "NODE", "POOL ID", "VOLUMESNAPSHOT", "REASON")
	for _, what := range found.Unchecked {
		s.notef("Could not check %s.", what)
	}
	if found.Count()+len(found.Unchecked) == 0 {
		s.notef("There are no orphans.")
	}
}

func strandedRows(stranded []repair.Stranded) (rows []row) {
	for _, one := range stranded {
		rows = append(rows, row{cells: []string{one.Name, one.Node, one.Pool, cmp.Or(one.Claim, "-"), one.Reason}})
	}
	return rows
}
