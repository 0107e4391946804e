package router

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// fakeNode stands behind a real uplink, and fails as it is told to.
type fakeNode struct {
	csi.UnimplementedControllerServer
	NodeService
	name    string
	volumes sync.Map
	full    atomic.Bool
	// mute makes a volume and loses the answer.
	mute  atomic.Bool
	leave func()
}

func (n *fakeNode) Holds(name string) bool {
	_, ok := n.volumes.Load(name)
	return ok
}

func (n *fakeNode) CreateVolume(_ context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	if n.full.Load() && !n.Holds(req.GetName()) {
		return nil, errs.NoSpace.Errorf("full")
	}
	if n.volumes.Store(req.GetName(), nil); n.mute.Load() {
		return nil, context.DeadlineExceeded
	}
	return &csi.CreateVolumeResponse{Volume: &csi.Volume{VolumeId: n.name}}, nil
}

func (*fakeNode) GetCapacity(context.Context, *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	return &csi.GetCapacityResponse{AvailableCapacity: 7}, nil
}

type network struct {
	*testing.T
	hub     *Hub
	address string
	pin     *Pin
}

func newNetwork(t *testing.T) network { return newNetworkWithLimit(t, 3*pingEvery) }

func newNetworkWithLimit(t *testing.T, silence time.Duration) network {
	t.Helper()
	t.Parallel()
	certificate, key, err := NewKey()
	require.NoError(t, err)
	pair, err := tls.X509KeyPair(certificate, key)
	require.NoError(t, err)
	hub := NewHub(pair, func(_ context.Context, node, token string) error {
		if token != node {
			return errors.New("wrong token")
		}
		return nil
	})
	hub.silence = silence
	hub.started = hub.started.Add(-settleTime)
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = hub.Serve(t.Context(), listener) }()
	return network{t, hub, listener.Addr().String(), &Pin{Published: func(context.Context) (string, error) { return string(certificate), nil }}}
}

func (w network) await(name string, connected bool) {
	require.Eventually(w, func() bool { return w.hub.find(volume.NodeHash(name)).Connected() == connected }, time.Minute, time.Millisecond)
}

func (w network) uplink(name string) *Uplink {
	return &Uplink{Node: name, Controllers: []string{w.address}, Pin: w.pin, Token: func() ([]byte, error) { return []byte(name), nil }}
}

func (w network) join(name string) *fakeNode {
	ctx, cancel := context.WithCancel(w.Context())
	node, uplink := &fakeNode{name: name, leave: func() { cancel(); w.await(name, false) }}, w.uplink(name)
	uplink.Controller, uplink.Service = node, node
	go func() { _ = uplink.Run(ctx) }()
	w.await(name, true)
	return node
}

func create(t *testing.T, c *Controller, name string, nodes ...string) (string, error) {
	t.Helper()
	request := &csi.CreateVolumeRequest{Name: name, AccessibilityRequirements: &csi.TopologyRequirement{}, VolumeCapabilities: []*csi.VolumeCapability{{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
	}}}
	for _, node := range nodes {
		request.AccessibilityRequirements.Requisite = append(request.AccessibilityRequirements.Requisite, driver.TopologyOf(node))
	}
	response, err := c.CreateVolume(t.Context(), request)
	return response.GetVolume().GetVolumeId(), err
}

func TestLostAnswerNeverMakesASecondVolume(t *testing.T) {
	w := newNetwork(t)
	long := strings.Repeat("b", 100)
	a, b, leader := w.join("a"), w.join(long), &Controller{Hub: w.hub}
	a.full.Store(true)
	b.mute.Store(true)
	for _, name := range []string{"one", "two"} {
		_, err := create(t, leader, name, "a", long)
		require.Equal(t, codes.DeadlineExceeded, status.Code(err))
	}
	a.full.Store(false)
	b.mute.Store(false)

	where, err := create(t, &Controller{Hub: w.hub}, "one", "a", long)
	require.NoError(t, err)
	require.Equal(t, long, where, "a new leader asks who holds it")

	b.leave()
	_, err = create(t, leader, "two", "a", long)
	require.ErrorIs(t, err, errs.Unavailable, "the old leader waits for the node that may hold it")
	require.False(t, a.Holds("one") || a.Holds("two"))

	where, err = create(t, leader, "three", long, "a")
	require.NoError(t, err)
	require.Equal(t, "a", where, "a node that is away holds up no new volume")
	a.full.Store(true)
	_, err = create(t, leader, "four", long, "a")
	require.ErrorIs(t, err, errs.Unavailable)
	_, err = create(t, leader, "four", "a")
	require.Equal(t, codes.ResourceExhausted, status.Code(err))
}

func TestNodeThatIsAway(t *testing.T) {
	w := newNetwork(t)
	c, node := &Controller{Hub: w.hub}, w.join("a")
	w.join("b")
	capacity := func() (int64, error) {
		response, err := c.GetCapacity(t.Context(), &csi.GetCapacityRequest{AccessibleTopology: driver.TopologyOf("a")})
		return response.GetAvailableCapacity(), err
	}
	room, err := capacity()
	require.NoError(t, err)
	require.EqualValues(t, 7, room)

	node.leave()
	_, err = c.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: volume.ID{Node: volume.NodeHash("a"), Pool: strings.Repeat("p", 32), Key: volume.KeyOf("v")}.String()})
	require.ErrorIs(t, err, errs.Unavailable)
	require.ErrorContains(t, err, `node "a" is not connected`)
	_, err = c.DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{VolumeId: "nonsense"})
	require.NoError(t, err)
	_, err = capacity()
	require.ErrorIs(t, err, errs.Unavailable)

	w.hub.replace(nil, &Node{Name: "a", Since: time.Now().Add(-capacityGrace)})
	room, err = capacity()
	require.NoError(t, err)
	require.Zero(t, room)
}

func TestSilentPeerIsDroppedAndAnIdleOneIsKept(t *testing.T) {
	w := newNetwork(t)
	w.join("idle")
	idle := w.hub.find(volume.NodeHash("idle"))
	conn, err := w.uplink("silent").Connect(t.Context(), w.address)
	require.NoError(t, err)
	_, _ = io.Copy(io.Discard, conn)
	w.await("silent", false)
	require.Same(t, idle, w.hub.find(volume.NodeHash("idle")))

	require.NoError(t, idle.conn.Close())
	require.Eventually(t, func() bool { n := w.hub.find(volume.NodeHash("idle")); return n != idle && n.Connected() }, time.Minute, time.Millisecond)
}

func TestNodeThatIsSilentForTenSecondsStaysConnected(t *testing.T) {
	w := newNetworkWithLimit(t, silenceLimit)
	conn, err := w.uplink("busy").Connect(t.Context(), w.address)
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	w.await("busy", true)
	require.Never(t, func() bool { return !w.hub.find(volume.NodeHash("busy")).Connected() }, 10*time.Second, 100*time.Millisecond)
}

// A slow process has long, so only the kernel can tell in good time that the other host is dead.
func TestKernelWatchesTheOtherHost(t *testing.T) {
	w := newNetwork(t)
	conn, err := w.uplink("a").Connect(t.Context(), w.address)
	require.NoError(t, err)
	w.await("a", true)
	for _, end := range []net.Conn{conn, w.hub.find(volume.NodeHash("a")).conn.Conn} {
		raw, err := end.(*tls.Conn).NetConn().(*net.TCPConn).SyscallConn()
		require.NoError(t, err)
		require.NoError(t, raw.Control(func(fd uintptr) {
			limit, err := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT)
			require.NoError(t, err)
			require.Equal(t, 10000, limit)
		}))
	}
}

func TestNewReplicaWaitsForItsNodesButNotForEver(t *testing.T) {
	w := newNetwork(t)
	w.join("a")
	require.Equal(t, []string{"b"}, w.hub.Awaited([]string{"a", "b"}))
	require.Empty(t, (&Hub{started: time.Now().Add(-2 * GatherTime)}).Awaited([]string{"b"}))
}

// The greetings are written out, so that a change which would strand a neighbouring release fails here.
func TestNeighbouringReleases(t *testing.T) {
	w := newNetwork(t)
	greet := func(text string) welcome {
		conn, err := (&tls.Dialer{Config: w.pin.tlsConfig(t.Context())}).DialContext(t.Context(), "tcp", w.address)
		require.NoError(t, err)
		_, err = conn.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(text))), text...))
		require.NoError(t, err)
		answer, err := readGreeting[welcome](conn)
		require.NoError(t, errors.Join(err, conn.Close()))
		return answer
	}
	require.Equal(t, welcome{Protocol: 1}, greet(`{"protocols":[1],"release":"old","node":"a","token":"a"}`))
	require.Equal(t, welcome{Protocol: 1}, greet(`{"protocols":[1,2],"release":"next","node":"a","token":"a","more":{"x":1}}`))
	require.Contains(t, greet(`{"protocols":[3],"release":"far","node":"a","token":"a"}`).Refusal, "one release at a time")

	w.join("b")
	unknown := method[struct{}, struct{}]{name: "OfTheNextRelease"}
	_, err := unknown.call(t.Context(), w.hub.find(volume.NodeHash("b")), struct{}{})
	require.Equal(t, codes.Unimplemented, status.Code(err))
	_, err = create(t, &Controller{Hub: w.hub}, "one", "b")
	require.NoError(t, err)
}

func FuzzGreeting(f *testing.F) {
	f.Add("\x00\x00\x00\x02{}")
	f.Fuzz(func(t *testing.T, text string) {
		if greeting, err := readGreeting[hello](strings.NewReader(text)); err == nil {
			require.LessOrEqual(t, len(greeting.Token), 3*maxGreetingBytes)
		}
	})
}
