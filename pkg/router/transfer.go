package router

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// replica is the address of a link, as the calls that come over it see it.
type replica struct {
	address string
	// gone is closed with the link.
	gone <-chan struct{}
}

func (replica) Network() string  { return "tcp" }
func (r replica) String() string { return r.address }

func caller(ctx context.Context) (r replica) {
	if from, ok := peer.FromContext(ctx); ok {
		r, _ = from.Addr.(replica)
	}
	return r
}

// transferVia opens a connection of its own to a replica while use runs. The link's pings watch over it.
func (u *Uplink) transferVia(ctx context.Context, r replica, ticket string, use func(context.Context, net.Conn) error) error {
	conn, err := u.connect(ctx, r.address, ticket)
	if err != nil {
		return lost(err)
	}
	using, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-using.Done():
		case <-r.gone:
		}
		_ = conn.Close()
	}()
	return use(using, conn)
}

// Elsewhere returns the way to the source of the volume that a call creates, or nil if the controller has ordered none.
func (u *Uplink) Elsewhere(call context.Context) volume.Opener {
	tickets, r := metadata.ValueFromIncomingContext(call, ticketKey), caller(call)
	if len(tickets) == 0 {
		return nil
	}
	return func(ctx context.Context, use func(volume.Origin) error) error {
		return u.transferVia(ctx, r, tickets[0], func(_ context.Context, conn net.Conn) error { return receive(conn, use) })
	}
}

// offer sends a volume or a snapshot, in the background, to the replica that made the call.
func (u *Uplink) offer(lifetime, call context.Context, order offerRequest) {
	id, err := volume.ParseAnyID(order.Source)
	if err == nil {
		err = u.transferVia(lifetime, caller(call), order.Ticket, func(ctx context.Context, conn net.Conn) error {
			return serve(ctx, conn, u.Node, u.Service.Open(id))
		})
	}
	if err != nil {
		slog.Warn("cannot send a copy to another node", "source", order.Source, "error", err)
	}
}

// serve is the source's end of a transfer.
func serve(ctx context.Context, conn io.ReadWriter, node string, open volume.Opener) error {
	f := &frames{conn: conn}
	err := open(ctx, func(origin volume.Origin) error {
		shape, _ := json.Marshal(origin.Shape())
		if err := f.write(header{Kind: shapeFrame}, shape); err != nil {
			return err
		}
		if _, _, err := f.read(nil); err != nil {
			return err
		}
		// Nothing more comes, so a read that ends means that the receiver has gone.
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		go func() { _, _, err := f.read(nil); cancel(err) }()
		return origin.Send(ctx, f)
	})
	if err != nil {
		_ = f.writeFailure(fmt.Errorf("on node %q: %w", node, err))
		return err
	}
	return f.write(header{Kind: endFrame}, nil)
}

// remote is a volume.Origin on another node.
type remote struct {
	*frames
	shape  volume.Shape
	buffer []byte
}

// receive is the other end of serve.
func receive(conn io.ReadWriter, use func(volume.Origin) error) error {
	return blocks.WithBuffer(func(buffer []byte) error {
		r := &remote{frames: &frames{conn: conn}, buffer: buffer}
		h, body, err := r.read(buffer)
		if err != nil {
			return err
		}
		if h.Kind != shapeFrame || json.Unmarshal(body, &r.shape) != nil || min(r.shape.Size, r.shape.Granule) <= 0 || max(r.shape.Size, r.shape.Granule) > size.Max {
			return errGarbled
		}
		return use(r)
	})
}

// Shape implements volume.Origin.
func (r *remote) Shape() volume.Shape { return r.shape }

// Send implements volume.Origin. The connection closes when the context ends.
func (r *remote) Send(_ context.Context, to volume.Receiver) error {
	for err := r.write(header{Kind: goAheadFrame}, nil); ; {
		if err != nil {
			return err
		}
		h, body, readErr := r.read(r.buffer)
		switch within := h.Start >= 0 && h.Length > 0 && h.Length <= r.shape.Size-h.Start; {
		case readErr != nil || h.Kind == endFrame:
			return readErr
		case h.Kind == expectFrame:
			err = to.Expect(blocks.Estimate{Read: h.Length, Written: h.Start})
		case within && h.Kind == dataFrame && int64(len(body)) == h.Length:
			err = to.Take(blocks.Piece{Start: h.Start, Length: h.Length, Bytes: body})
		case within && (h.Kind == zerosFrame || h.Kind == holeFrame):
			err = to.Take(blocks.Piece{Start: h.Start, Length: h.Length, Hole: h.Kind == holeFrame})
		default:
			err = errs.Unavailable.Errorf("the source's node sent a frame that does not belong to the volume: run the same release on both nodes")
		}
	}
}
