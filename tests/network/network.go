// Package network runs a controller and nodes, with real connections, in a test's own process.
package network

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/monitor"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
	"github.com/headroom-csi/headroom/tests/rig"
)

// Network is a controller that nodes can join.
type Network struct {
	hub        *router.Hub
	address    string
	pin        *router.Pin
	controller csi.ControllerClient
	t          rig.T
}

// background runs serve until the test ends, or until stop is called.
func background(t rig.T, serve func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- serve(ctx) }()
	stop = sync.OnceFunc(func() { cancel(); require.NoError(t, <-ended) })
	t.Cleanup(stop)
	return stop
}

func listen(t rig.T) net.Listener {
	return rig.Must(new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:0"))(t)
}

func serveLocally(t rig.T, where string, register func(*grpc.Server)) *grpc.ClientConn {
	server, listener := driver.NewServer(where), listen(t)
	register(server)
	background(t, func(ctx context.Context) error { return driver.Serve(ctx, server, listener) })
	conn := rig.Must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// New starts a controller that takes every node at its word.
func New(t rig.T) *Network {
	t.Helper()
	certificate, key, err := router.NewKey()
	require.NoError(t, err)
	listener := listen(t)
	n := &Network{
		t: t, address: listener.Addr().String(),
		hub: router.NewHub(rig.Must(tls.X509KeyPair(certificate, key))(t), func(context.Context, string, string) error { return nil }),
		pin: &router.Pin{Published: func(context.Context) (string, error) { return string(certificate), nil }},
	}
	background(t, func(ctx context.Context) error { return n.hub.Serve(ctx, listener) })
	n.controller = csi.NewControllerClient(serveLocally(t, "the controller", func(s *grpc.Server) { csi.RegisterControllerServer(s, &router.Controller{Hub: n.hub}) }))
	return n
}

// Member is a node of a Network. Its controller calls go through the controller, and its new volumes are made on it.
type Member struct {
	*rig.Driver
	// CutAfter, if positive, cuts the next of the node's connections that has carried that many bytes one way.
	CutAfter atomic.Int64
	// Leave ends the node's link.
	Leave func()
}

// Join starts a node, and waits until the controller reaches it.
func (n *Network) Join(name string, storage *rig.Pool) *Member {
	t := n.t
	t.Helper()
	m := &Member{Driver: rig.NewDriver(t, storage)}
	m.ControllerClient, m.Topology = n.controller, driver.TopologyOf(name)
	specs := rig.Must(pool.ParseSpecs([]string{storage.Settings}, size.Amount{}))(t)
	volumes := rig.Must(volume.Start(context.Background(), volume.Config{Node: name, Pools: specs, StateDir: m.StateDir(), Patience: rig.Patience, FreezeLimit: rig.Patience, Open: pool.Open}))(t)
	t.Cleanup(func() { require.NoError(t, volumes.Close()) })
	m.NodeClient = csi.NewNodeClient(serveLocally(t, name, func(s *grpc.Server) { csi.RegisterNodeServer(s, &driver.Node{Volumes: volumes}) }))

	entrance := listen(t)
	t.Cleanup(func() { _ = entrance.Close() })
	go m.forward(entrance, n.address)
	uplink := &router.Uplink{
		Node: name, Controllers: []string{entrance.Addr().String()}, Pin: n.pin, Service: monitor.New(volumes),
		Token: func() ([]byte, error) { return nil, nil },
	}
	uplink.Controller = &driver.Controller{Volumes: volumes, Clustered: true, Elsewhere: uplink.Elsewhere}
	m.Leave = background(t, uplink.Run)
	rig.Eventually(t, name+" is connected", func() bool {
		_, err := m.GetCapacity(context.Background(), &csi.GetCapacityRequest{AccessibleTopology: m.Topology})
		return err == nil
	})
	return m
}

func (m *Member) forward(entrance net.Listener, address string) {
	for {
		near, err := entrance.Accept()
		if err != nil {
			return
		}
		far, err := new(net.Dialer).DialContext(context.Background(), "tcp", address)
		if err != nil {
			_ = near.Close()
			continue
		}
		pass := func(to, from net.Conn) {
			defer func() { _, _ = to.Close(), from.Close() }()
			const step = 64 * size.KiB
			for passed := step; ; passed += step {
				if _, err := io.CopyN(to, from, step); err != nil {
					return
				}
				if limit := m.CutAfter.Load(); limit > 0 && passed >= limit && m.CutAfter.CompareAndSwap(limit, 0) {
					return
				}
			}
		}
		go pass(near, far)
		go pass(far, near)
	}
}
