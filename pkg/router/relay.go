package router

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log/slog"
	"net"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// ticketKey names, in the metadata of CreateVolume, the ticket with which the node can fetch the volume's source.
const ticketKey = "headroom-ticket"

// ticket lets one node open one connection for a transfer.
type ticket struct {
	node string
	// attend has the connection until it returns.
	attend func(context.Context, *watchedConn)
}

func (h *Hub) issue(t ticket) (code string, revoke func()) {
	code = rand.Text()
	h.tickets.Store(code, t)
	return code, func() { h.tickets.Delete(code) }
}

func (h *Hub) redeem(node, code string) (ticket, error) {
	value, _ := h.tickets.LoadAndDelete(code)
	if t, ok := value.(ticket); ok && t.node == node {
		return t, nil
	}
	return ticket{}, errors.New("no such transfer is ordered for this node")
}

// order lets a node fetch a source from another, once, until revoke is called. A transfer that has begun goes on.
func (h *Hub) order(ctx context.Context, receiver *Node, source volume.ID) (_ context.Context, revoke func()) {
	code, revoke := h.issue(ticket{receiver.Name, func(ctx context.Context, conn *watchedConn) {
		if err := h.relay(ctx, source, receiver, conn); err != nil {
			slog.WarnContext(ctx, "cannot begin a transfer", "source", source.String(), "to", receiver.Name, "error", err)
			_ = (&frames{conn: conn.Conn}).writeFailure(err)
		}
	}})
	return metadata.AppendToOutgoingContext(ctx, ticketKey, code), revoke
}

// relay has the source's node connect too, and joins the two connections until either, or either node's link, ends.
func (h *Hub) relay(ctx context.Context, source volume.ID, receiver *Node, to *watchedConn) error {
	sender, err := h.reach(ctx, source.Node, "its source's node")
	if err != nil {
		return err
	}
	arrived := make(chan *watchedConn)
	code, revoke := h.issue(ticket{sender.Name, func(_ context.Context, conn *watchedConn) {
		select {
		case arrived <- conn:
			<-to.closed
		case <-to.closed:
		}
	}})
	defer revoke()
	waiting, cancel := context.WithTimeout(ctx, 2*handshakeTimeout)
	defer cancel()
	if _, err := offer.call(waiting, sender, offerRequest{Source: source.String(), Ticket: code}); err != nil {
		return errs.Unavailable.Errorf("cannot ask node %q for its source: %w", sender.Name, err)
	}
	var from *watchedConn
	select {
	case from = <-arrived:
	case <-waiting.Done():
		return errs.Unavailable.Errorf("node %q did not begin to send its source: see its log", sender.Name)
	}
	start, ended := time.Now(), make(chan struct{}, 2)
	pass := func(to, from net.Conn) { _, _ = io.Copy(to, from); ended <- struct{}{} }
	// A transfer may be silent for long, so it does without the deadline of a watched connection.
	go pass(from.Conn, to.Conn)
	go pass(to.Conn, from.Conn)
	select {
	case <-ended:
	case <-sender.conn.closed:
	case <-receiver.conn.closed:
	}
	slog.InfoContext(ctx, "relayed a transfer", "source", source.String(), "from", sender.Name, "to", receiver.Name, "duration", time.Since(start))
	return nil
}
