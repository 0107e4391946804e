package router

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// settleTime is how long after its start a replica waits for a node rather than call it away.
const settleTime = 5 * time.Second

// Hub is a controller replica's end of the nodes' connections.
type Hub struct {
	Key          tls.Certificate
	Authenticate Authenticator
	// Attend, if set, runs for each connected node. Its context ends with the connection.
	Attend func(context.Context, *Node)

	mu      sync.Mutex
	started time.Time
	silence time.Duration
	// nodes holds every node that has connected and is not forgotten, by the hash of its name.
	nodes map[string]*Node
	// published holds the names of the nodes that have a metric.
	published map[string]bool
	// tickets maps the code of each unused ticket to the ticket.
	tickets sync.Map
}

// Node is a node as a replica last saw it. It does not change; a newer one replaces it.
type Node struct {
	Name, Release string
	// Since is when the node connected, or if it is away, when it left.
	Since time.Time

	conn   *watchedConn
	client *grpc.ClientConn
}

// Connected reports whether calls can reach the node.
func (n *Node) Connected() bool { return n.client != nil }

func (n *Node) csi() csi.ControllerClient { return csi.NewControllerClient(n.client) }

// NewHub returns a hub that no node has reached yet.
func NewHub(key tls.Certificate, authenticate Authenticator) *Hub {
	return &Hub{Key: key, Authenticate: authenticate, started: time.Now(), silence: silenceLimit, nodes: map[string]*Node{}, published: map[string]bool{}}
}

// Serve accepts nodes until ctx ends.
func (h *Hub) Serve(ctx context.Context, listener net.Listener) error {
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	config := &tls.Config{Certificates: []tls.Certificate{h.Key}, MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true}
	var attending sync.WaitGroup
	defer attending.Wait()
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			attending.Go(func() { h.attend(ctx, tls.Server(conn, config)) })
		case errors.Is(err, net.ErrClosed):
			return nil
		default:
			slog.WarnContext(ctx, "cannot accept a node", "error", err)
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func (h *Hub) attend(ctx context.Context, secured net.Conn) {
	conn := watch(secured, h.silence)
	hangUp := func() { _ = conn.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	greeting, transfer, err := h.admit(ctx, secured)
	if err != nil {
		slog.WarnContext(ctx, "refused a connection", "from", conn.RemoteAddr().String(), "error", err)
		return
	}
	if transfer.attend != nil {
		transfer.attend(ctx, conn)
		return
	}
	node := &Node{Name: greeting.Node, Release: greeting.Release, Since: time.Now(), conn: conn}
	if err = watchHost(secured); err == nil {
		node.client, err = clientOver(conn)
	}
	if err != nil {
		slog.WarnContext(ctx, "cannot call a node", "node", node.Name, "error", err)
		return
	}
	defer func() { _ = node.client.Close() }()
	h.replace(nil, node)
	slog.InfoContext(ctx, "a node connected", "node", node.Name, "release", node.Release)
	if h.Attend != nil {
		connected, leave := context.WithCancel(ctx)
		defer leave()
		go h.Attend(connected, node)
	}
	<-conn.closed
	h.replace(node, &Node{Name: node.Name, Release: node.Release, Since: time.Now()})
	slog.InfoContext(ctx, "a node left", "node", node.Name)
}

func (h *Hub) admit(ctx context.Context, conn net.Conn) (greeting hello, transfer ticket, err error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	deadline, _ := ctx.Deadline()
	if err := conn.SetDeadline(deadline); err != nil {
		return greeting, transfer, err
	}
	if greeting, err = readGreeting[hello](conn); err != nil {
		return greeting, transfer, err
	}
	if err = h.Authenticate(ctx, greeting.Node, greeting.Token); err == nil && !slices.Contains(greeting.Protocols, protocol) {
		err = fmt.Errorf("release %s cannot talk to release %.64q: upgrade one release at a time", driver.Version(), greeting.Release)
	}
	if err == nil && greeting.Ticket != "" {
		transfer, err = h.redeem(greeting.Node, greeting.Ticket)
	}
	if err != nil {
		return greeting, transfer, errors.Join(err, writeGreeting(conn, welcome{Refusal: err.Error()}))
	}
	return greeting, transfer, errors.Join(writeGreeting(conn, welcome{Protocol: protocol}), conn.SetDeadline(time.Time{}))
}

// clientOver makes a gRPC client of one connection, which TLS already protects.
func clientOver(conn net.Conn) (*grpc.ClientConn, error) {
	unused := make(chan net.Conn, 1)
	unused <- conn
	close(unused)
	client, err := grpc.NewClient("passthrough:///node",
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithIdleTimeout(0), grpc.WithReadBufferSize(4096), grpc.WithWriteBufferSize(4096),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if conn, ok := <-unused; ok {
				return conn, nil
			}
			return nil, errors.New("the node is leaving")
		}))
	if err == nil {
		client.Connect()
	}
	return client, err
}

// replace records a node, unless it is meant to follow one that has been replaced already.
func (h *Hub) replace(old, node *Node) {
	h.mu.Lock()
	hash := volume.NodeHash(node.Name)
	present := h.nodes[hash]
	if old == nil || present == old {
		h.nodes[hash] = node
		h.publish(node.Name, node.Connected())
	}
	h.mu.Unlock()
	// A node that restarts may be back before its old connection has timed out.
	if old == nil && present != nil && present.Connected() {
		_ = present.conn.Close()
	}
}

// Nodes returns every node that has connected since the replica started, unless it was removed.
func (h *Hub) Nodes() []*Node {
	h.mu.Lock()
	defer h.mu.Unlock()
	nodes := make([]*Node, 0, len(h.nodes))
	for _, node := range h.nodes {
		nodes = append(nodes, node)
	}
	return nodes
}

// GatherTime is above the time for which DNS is usually cached, after which a node that is running has found a new replica.
const GatherTime = 45 * time.Second

// Awaited returns those of the named nodes that a new replica should still wait for before it counts as ready.
func (h *Hub) Awaited(names []string) []string {
	if time.Since(h.started) > GatherTime {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return h.find(volume.NodeHash(name)).Connected() })
}

// find returns the node with that hash. One that never connected has been away since the start.
func (h *Hub) find(hash string) *Node {
	h.mu.Lock()
	defer h.mu.Unlock()
	if node, ok := h.nodes[hash]; ok {
		return node
	}
	return &Node{Since: h.started}
}

// reach returns a connected node. label is what to call it if it never connected.
func (h *Hub) reach(ctx context.Context, hash, label string) (*Node, error) {
	node := h.find(hash)
	for !node.Connected() && time.Since(h.started) < settleTime && ctx.Err() == nil {
		time.Sleep(20 * time.Millisecond)
		node = h.find(hash)
	}
	if node.Connected() {
		return node, nil
	}
	if node.Name != "" {
		label = fmt.Sprintf("node %q", node.Name)
	}
	return node, errs.Unavailable.Errorf("%s is not connected: this goes on by itself once the node and its headroom-node pod are running", label)
}
