package router

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/driver"
)

// connectTimeout is shorter than the handshake's, because a replica's old address answers nothing and its new one is waiting.
const connectTimeout = 8 * time.Second

// Uplink is a node's end of its connections.
type Uplink struct {
	Node string
	// Controllers has the address of each replica.
	Controllers []string
	// Token is called for each connection, because kubelet renews the token.
	Token func() ([]byte, error)
	Pin   *Pin

	// Controller and Service are what the replicas may call. Mounting is not among it.
	Controller csi.ControllerServer
	Service    NodeService
}

// Run keeps a connection to every replica until ctx ends and the running calls have finished.
func (u *Uplink) Run(ctx context.Context) error {
	server := driver.NewServer(fmt.Sprintf("node %q", u.Node), grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingEvery, Timeout: silenceLimit}))
	csi.RegisterControllerServer(server, u.Controller)
	server.RegisterService(&nodeServiceDescription, serving{u, ctx})
	listener := &dialled{conns: make(chan net.Conn), closed: make(chan struct{})}
	var dialling sync.WaitGroup
	defer dialling.Wait()
	for _, address := range u.Controllers {
		dialling.Go(func() { u.stayConnected(ctx, address, listener) })
	}
	return driver.Serve(ctx, server, listener)
}

func (u *Uplink) stayConnected(ctx context.Context, address string, listener *dialled) {
	// The jitter keeps a cluster's nodes from returning all at once.
	fresh := wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 1, Cap: 1500 * time.Millisecond, Steps: math.MaxInt}
	backoff, lastFailure := fresh, time.Time{}
	for ctx.Err() == nil {
		if conn, err := u.Connect(ctx, address); err == nil {
			slog.InfoContext(ctx, "connected to a controller", "address", address)
			start := time.Now()
			if listener.serve(ctx, address, conn); ctx.Err() == nil {
				slog.WarnContext(ctx, "lost a controller", "address", address)
			}
			if lastFailure = (time.Time{}); time.Since(start) > hostLimit {
				backoff = fresh
			}
		} else if time.Since(lastFailure) > 10*time.Second && ctx.Err() == nil {
			slog.WarnContext(ctx, "cannot connect to a controller", "address", address, "error", err)
			lastFailure = time.Now()
		}
		select {
		case <-ctx.Done():
		case <-time.After(backoff.Step()):
		}
	}
}

// Connect dials a replica, checks its certificate, and only then shows the token.
func (u *Uplink) Connect(ctx context.Context, address string) (net.Conn, error) {
	conn, err := u.connect(ctx, address, "")
	if err != nil {
		return nil, err
	}
	if err := watchHost(conn); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func (u *Uplink) connect(ctx context.Context, address, ticket string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	token, err := u.Token()
	if err != nil {
		return nil, err
	}
	plain, err := (&net.Dialer{Timeout: connectTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	conn := tls.Client(plain, u.Pin.tlsConfig(ctx))
	stopClosing := context.AfterFunc(ctx, func() { _ = plain.Close() })
	if err = u.greet(conn, string(token), ticket); !stopClosing() || err != nil {
		_ = plain.Close()
		return nil, errors.Join(err, ctx.Err())
	}
	return conn, nil
}

func (u *Uplink) greet(conn net.Conn, token, ticket string) error {
	if err := writeGreeting(conn, hello{Protocols: []int{protocol}, Release: driver.Version(), Node: u.Node, Token: token, Ticket: ticket}); err != nil {
		return err
	}
	answer, err := readGreeting[welcome](conn)
	if err == nil && answer.Protocol != protocol {
		return fmt.Errorf("refused: %s", answer.Refusal)
	}
	return err
}

// dialled is a net.Listener whose connections we opened ourselves.
type dialled struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

// link tells the calls that come over it which replica made them.
type link struct {
	*watchedConn
	address string
}

func (l link) RemoteAddr() net.Addr { return replica{l.address, l.closed} }

// serve hands a connection to the server and waits for it to end.
func (l *dialled) serve(ctx context.Context, address string, conn net.Conn) {
	watched := watch(conn, silenceLimit)
	select {
	case l.conns <- link{watched, address}:
		<-watched.closed
	case <-ctx.Done():
		_ = conn.Close()
	}
}

func (l *dialled) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *dialled) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (*dialled) Addr() net.Addr { return &net.UnixAddr{Name: "the controllers' calls"} }
