package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	authenticationclient "k8s.io/client-go/kubernetes/typed/authentication/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	storageclient "k8s.io/client-go/kubernetes/typed/storage/v1"

	"github.com/headroom-csi/headroom/pkg/claims"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/router"
)

type controllerFlags struct {
	clusterFlags
	endpoint, linkAddress, nodeAccount string
}

func controllerCommand() *cobra.Command {
	var flags controllerFlags
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Forward the sidecars' calls to the nodes of a cluster",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return runController(cmd.Context(), &flags) },
	}
	flags.register(cmd)
	cmd.Flags().StringVar(&flags.endpoint, "endpoint", "unix:///csi/csi.sock", "the CSI socket")
	cmd.Flags().StringVar(&flags.linkAddress, "link-address", ":9810", "where nodes connect")
	cmd.Flags().StringVar(&flags.nodeAccount, "node-service-account", "headroom-node", "the service account whose pods may connect")
	return cmd
}

func runController(ctx context.Context, flags *controllerFlags) error {
	socket, err := driver.SocketPath(flags.endpoint)
	if err != nil {
		return fmt.Errorf("--endpoint: %w", err)
	}
	config, err := apiConfig()
	if err != nil {
		return err
	}
	client, coreErr := coreclient.NewForConfig(config)
	storage, storageErr := storageclient.NewForConfig(config)
	authentication, authenticationErr := authenticationclient.NewForConfig(config)
	if err := cmp.Or(coreErr, storageErr, authenticationErr); err != nil {
		return err
	}
	key, err := router.EnsureKey(ctx, client, flags.namespace)
	if err != nil {
		return fmt.Errorf("get the controllers' key: %w", err)
	}
	link, err := listenTCP(ctx, flags.linkAddress)
	if err != nil {
		return err
	}
	hub := router.NewHub(key, router.ReviewTokens(authentication.TokenReviews(), flags.namespace, flags.nodeAccount))
	server := driver.NewServer("the controller")
	csi.RegisterControllerServer(server, &router.Controller{Hub: hub, Claims: client})
	keeper, err := claims.New(client, storage)
	if err != nil {
		return err
	}
	hub.Attend = keeper.Attend

	mux := observability(socket)
	mux.Handle("GET /readyz", readyz(hub, storage.CSINodes()))

	group, ctx := errgroup.WithContext(ctx)
	// The nodes stay connected until the running calls have finished.
	linked, unlink := context.WithCancel(context.WithoutCancel(ctx))
	group.Go(func() error { return hub.Serve(linked, link) })
	group.Go(func() error { defer unlink(); return serveCSI(ctx, server, socket) })
	group.Go(func() error { return serveHTTP(ctx, flags.httpAddress, mux) })
	group.Go(func() error { return serveHTTP(ctx, fmt.Sprint("127.0.0.1:", router.AdminPort), hub.AdminHandler()) })
	group.Go(func() error { keeper.Run(ctx); return nil })
	group.Go(func() error { keeper.TrackNodes(ctx, hub.Expect); return nil })
	return group.Wait()
}

// readyz passes once the nodes have found this replica, so that a rollout or a drain does not take the other away before.
func readyz(hub *router.Hub, nodes storageclient.CSINodeInterface) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		list, err := nodes.List(r.Context(), meta.ListOptions{ResourceVersion: "0"})
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		var names []string
		for _, node := range list.Items {
			if driver.RunsOn(node) {
				names = append(names, node.Name)
			}
		}
		if awaited := hub.Awaited(names); len(awaited) > 0 {
			http.Error(w, fmt.Sprintf("waiting for %d nodes to connect, such as %s", len(awaited), awaited[0]), http.StatusServiceUnavailable)
		}
	}
}
