package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/headroom-csi/headroom/pkg/driver"
)

// clusterFlags are the flags of every command that runs in a pod.
type clusterFlags struct{ namespace, httpAddress string }

func (f *clusterFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.namespace, "namespace", "headroom-system", "the namespace that the driver is installed in")
	cmd.Flags().StringVar(&f.httpAddress, "http-address", ":9809", "where to serve /healthz and /metrics")
}

func apiConfig() (*rest.Config, error) {
	klog.SetSlogLogger(slog.Default())
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("%w: this command runs in the chart's pods; without Kubernetes, use `headroom standalone`", err)
	}
	// After a restart, every node of the cluster wants its token reviewed at once.
	config.QPS, config.Burst, config.UserAgent = 200, 400, "headroom/"+driver.Version()
	return config, nil
}

func observability(socket string) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", healthz(socket))
	mux.Handle("GET /metrics", promhttp.Handler())
	return mux
}

// healthz passes if a call over the CSI socket is answered.
func healthz(socket string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
		if err == nil {
			_, err = csi.NewIdentityClient(conn).Probe(r.Context(), &csi.ProbeRequest{})
			err = errors.Join(err, conn.Close())
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	}
}

func listenTCP(ctx context.Context, address string) (net.Listener, error) {
	return new(net.ListenConfig).Listen(ctx, "tcp", address)
}

// serveHTTP serves until ctx ends.
func serveHTTP(ctx context.Context, address string, handler http.Handler) error {
	listener, err := listenTCP(ctx, address)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// serveCSI serves until ctx ends and the running calls have finished.
func serveCSI(ctx context.Context, server *grpc.Server, socket string) error {
	listener, err := driver.Listen(ctx, socket)
	if err != nil {
		return err
	}
	return driver.Serve(ctx, server, listener)
}
