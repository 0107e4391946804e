package main

import (
	"github.com/spf13/cobra"

	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/watchdog"
)

func watchdogCommand() *cobra.Command {
	var flags poolFlags
	cmd := &cobra.Command{
		Use:   "watchdog [--state-dir DIR] [--pool SPEC ...]",
		Short: "Thaw and resume the volumes that a dead driver left held; give it that driver's flags",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			specs, err := pool.ParseSpecs(flags.pools, size.Amount{})
			if err != nil {
				return err
			}
			var groups []string
			for _, spec := range specs {
				if spec.Type == pool.LVM {
					groups = append(groups, spec.Group)
				}
			}
			watchdog.Run(cmd.Context(), flags.stateDir, groups)
			return nil
		},
	}
	flags.register(cmd)
	return cmd
}
