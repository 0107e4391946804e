// Command driver is the headroom-csi driver. `make build` names it headroom.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	err := rootCommand().ExecuteContext(ctx)
	if loop.AwaitRemovals(); err != nil {
		fmt.Fprintln(os.Stderr, "headroom:", driver.OneLine(err))
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	var level string
	root := &cobra.Command{
		Use:           "headroom",
		Short:         "A CSI driver for node-local volumes that grow online",
		Version:       driver.Version(),
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(*cobra.Command, []string) error {
			var parsed slog.Level
			if err := parsed.UnmarshalText([]byte(level)); err != nil {
				return fmt.Errorf("--log-level %q: use debug, info, warn or error", level)
			}
			slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: parsed})))
			return nil
		},
	}
	root.PersistentFlags().StringVar(&level, "log-level", "info", "debug, info, warn or error")
	root.AddCommand(standaloneCommand(), controllerCommand(), nodeCommand(), watchdogCommand())
	return root
}
