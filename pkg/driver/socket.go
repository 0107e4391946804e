package driver

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
)

const maxSocketPath = 107

// SocketPath returns the path in an endpoint such as unix:///run/csi.sock.
func SocketPath(endpoint string) (string, error) {
	path := strings.TrimPrefix(strings.TrimPrefix(strings.TrimSpace(endpoint), "unix:"), "//")
	switch {
	case !filepath.IsAbs(path):
		return "", fmt.Errorf("the endpoint %q is not a Unix socket with an absolute path: write unix:///PATH/csi.sock", endpoint)
	case len(path) > maxSocketPath:
		return "", fmt.Errorf("the socket's path is longer than the kernel's limit of %d bytes: use a shorter one", maxSocketPath)
	}
	return path, nil
}

// Listen opens a Unix socket. It replaces one that a dead process left, and nothing else.
func Listen(ctx context.Context, path string) (net.Listener, error) {
	if info, err := os.Lstat(path); err == nil {
		if info.Mode()&os.ModeSocket == 0 {
			return nil, fmt.Errorf("%s exists and is not a socket: remove it, or use another endpoint", path)
		}
		if conn, err := new(net.Dialer).DialContext(ctx, "unix", path); err == nil {
			return nil, errors.Join(fmt.Errorf("another process serves %s: stop it, or use another endpoint", path), conn.Close())
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	// Whoever can connect can mount anywhere.
	return listener, os.Chmod(path, 0o660)
}

// NewServer returns a gRPC server with the Identity service. Stopping it waits for running calls.
func NewServer(where string, options ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(append(options, grpc.ChainUnaryInterceptor(Interceptor(where)), grpc.WaitForHandlers(true))...)
	csi.RegisterIdentityServer(server, Identity{})
	return server
}

// Serve serves until ctx ends and the running calls have finished.
func Serve(ctx context.Context, server *grpc.Server, listener net.Listener) error {
	slog.InfoContext(ctx, "serving", "address", listener.Addr().String(), "version", Version())
	defer context.AfterFunc(ctx, server.GracefulStop)()
	if err := server.Serve(listener); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}
