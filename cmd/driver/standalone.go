package main

import (
	"context"
	"errors"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/size"
)

func standaloneCommand() *cobra.Command {
	var flags storageFlags
	cmd := &cobra.Command{
		Use:     "standalone --endpoint unix:///PATH/csi.sock --node-id NAME --pool SPEC [--pool SPEC ...]",
		Short:   "Serve the Identity, Controller and Node services on one socket, without Kubernetes",
		Example: "  headroom standalone --endpoint unix:///run/headroom/csi.sock --node-id node-1 --pool type=loop,dir=/var/lib/headroom",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return runStandalone(cmd.Context(), &flags) },
	}
	flags.register(cmd)
	return cmd
}

func runStandalone(ctx context.Context, flags *storageFlags) error {
	if len(flags.pools) == 0 {
		return errors.New("there is no pool: add one, such as --pool type=loop,dir=/var/lib/headroom")
	}
	storage, err := flags.open(ctx, size.Amount{Bytes: size.GiB}, 10*time.Minute)
	if err != nil {
		return err
	}
	volumes := storage.node.Volumes
	for _, state := range volumes.Pools().States() {
		if state.Err != nil {
			return state.Err
		}
	}
	server := driver.NewServer(storage.where())
	csi.RegisterControllerServer(server, storage.controller)
	csi.RegisterNodeServer(server, storage.node)
	listener, err := driver.Listen(ctx, storage.socket)
	if err == nil {
		storage.announce()
		err = driver.Serve(ctx, server, listener)
	}
	return errors.Join(err, volumes.Close())
}
