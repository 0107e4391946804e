package plugin

import (
	"context"

	"github.com/spf13/cobra"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/repair"
)

func (s *session) completingNodes() cobra.CompletionFunc {
	return s.completing(func(ctx context.Context) ([]string, error) {
		list, err := s.client.CoreV1().Nodes().List(ctx, meta.ListOptions{})
		return namesOf("", list.Items), err
	})
}

func (s *session) retireCommand() *cobra.Command {
	var lostPools []string
	cmd := &cobra.Command{
		Use: "retire NODE", Short: "Release the claims and snapshots of a node that is dead or has lost a disk, so that their owners rebuild them",
		Args: cobra.ExactArgs(1), ValidArgsFunction: s.completingNodes(),
		RunE: s.running(func(ctx context.Context, args []string) error { return s.retire(ctx, args[0], lostPools) }),
	}
	cmd.Flags().StringSliceVar(&lostPools, "lost-pool", nil, "release only what was in the pool with this id, whose disk is gone for good")
	s.offerYes(cmd)
	s.offerDryRun(cmd)
	return cmd
}

func (s *session) retire(ctx context.Context, node string, lostPools []string) error {
	return s.deleteConfirmed(ctx, node, func(c *repair.Cluster) (repair.Plan, error) { return c.Retire(node, lostPools) })
}
