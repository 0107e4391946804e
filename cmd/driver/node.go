package main

import (
	"context"
	"os"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/monitor"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
)

// Kubelet evicts pods when its disk has under 15% free, and a loop pool is often on that disk.
var clusterReserve = size.Amount{Percent: 25}

type nodeFlags struct {
	cluster               clusterFlags
	storage               storageFlags
	controllers           []string
	tokenFile, kubeletDir string
}

func nodeCommand() *cobra.Command {
	var flags nodeFlags
	cmd := &cobra.Command{
		Use:   "node",
		Short: "Serve one node's volumes to its kubelet and to the controllers",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return runNode(cmd.Context(), &flags) },
	}
	flags.cluster.register(cmd)
	flags.storage.register(cmd)
	cmd.Flags().StringArrayVar(&flags.controllers, "controller", nil, "HOST:PORT of a controller replica; repeat for each")
	cmd.Flags().StringVar(&flags.tokenFile, "token-file", "/run/headroom/token", "a service-account token for the audience "+router.Audience)
	cmd.Flags().StringVar(&flags.kubeletDir, "kubelet-dir", "", "kubelet's root directory, if only that is shared with the host")
	_ = cmd.MarkFlagRequired("controller")
	return cmd
}

func runNode(ctx context.Context, flags *nodeFlags) error {
	config, err := apiConfig()
	if err != nil {
		return err
	}
	client, err := coreclient.NewForConfig(config)
	if err != nil {
		return err
	}
	flags.storage.checkNode = func(ctx context.Context) error { return driver.CheckKubeletDir(ctx, flags.kubeletDir) }
	// A pool that takes longer to open is unavailable meanwhile, and holds up no other.
	storage, err := flags.storage.open(ctx, clusterReserve, 10*time.Second)
	if err != nil {
		return err
	}
	storage.controller.Clustered, storage.node.KubeletDir = true, flags.kubeletDir
	storage.announce()
	server := driver.NewServer(storage.where())
	csi.RegisterNodeServer(server, storage.node)
	watcher := monitor.New(storage.node.Volumes)
	prometheus.MustRegister(watcher)
	uplink := &router.Uplink{
		Node: storage.node.Volumes.Node(), Controllers: flags.controllers,
		Token:      func() ([]byte, error) { return os.ReadFile(flags.tokenFile) },
		Pin:        router.PinFromConfigMap(client.ConfigMaps(flags.cluster.namespace)),
		Controller: storage.controller, Service: watcher,
	}
	storage.controller.Elsewhere = uplink.Elsewhere
	defer storage.node.Volumes.StopCopies()

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serveCSI(ctx, server, storage.socket) })
	group.Go(func() error { return uplink.Run(ctx) })
	group.Go(func() error { return serveHTTP(ctx, flags.cluster.httpAddress, observability(storage.socket)) })
	group.Go(func() error { watcher.Run(ctx); return nil })
	// The pools are left to the process's end: closing one whose disk hangs would hold that up.
	return group.Wait()
}
