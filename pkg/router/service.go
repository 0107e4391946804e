package router

import (
	"context"
	"encoding/json"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"

	"github.com/headroom-csi/headroom/pkg/volume"
)

// NodeService is what a node serves beside CSI. Its messages are JSON, so that
// either end can gain a field before the other.
type NodeService interface {
	// Holds reports whether the node has, or is making, the volume with that name.
	Holds(name string) bool
	Status() NodeStatus
	// Open is for sending a volume or a snapshot to another node.
	Open(id volume.ID) volume.Opener
	// Watch takes orders and sends reports until ctx ends or either fails.
	Watch(ctx context.Context, receive func() (Orders, error), send func(Report) error) error
}

const (
	nodeServiceName = "headroom.v1.Node"
	jsonSubtype     = "json"
)

type jsonCodec struct{}

func (jsonCodec) Name() string                          { return jsonSubtype }
func (jsonCodec) Marshal(message any) ([]byte, error)   { return json.Marshal(message) }
func (jsonCodec) Unmarshal(data []byte, into any) error { return json.Unmarshal(data, into) }

func init() { encoding.RegisterCodec(jsonCodec{}) }

// method is one call of NodeService, for both ends.
type method[Request, Response any] struct {
	name  string
	serve func(context.Context, serving, Request) Response
}

func (m method[Request, Response]) description() grpc.MethodDesc {
	return grpc.MethodDesc{MethodName: m.name, Handler: func(server any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		var request Request
		if err := decode(&request); err != nil {
			return nil, err
		}
		service, _ := server.(serving)
		return m.serve(ctx, service, request), nil
	}}
}

func (m method[Request, Response]) call(ctx context.Context, node *Node, request Request) (response Response, err error) {
	err = node.client.Invoke(ctx, "/"+nodeServiceName+"/"+m.name, request, &response, grpc.CallContentSubtype(jsonSubtype))
	return response, err
}

type (
	holdsRequest struct {
		Name string `json:"name"`
	}
	holdsResponse struct {
		Holds bool `json:"holds"`
	}
	offerRequest struct {
		Source string `json:"source"`
		Ticket string `json:"ticket"`
	}
)

var holds = method[holdsRequest, holdsResponse]{"Holds", func(_ context.Context, s serving, r holdsRequest) holdsResponse {
	return holdsResponse{s.Service.Holds(r.Name)}
}}

var statusMethod = method[struct{}, NodeStatus]{"Status", func(_ context.Context, s serving, _ struct{}) NodeStatus { return s.Service.Status() }}

var offer = method[offerRequest, struct{}]{"Offer", func(call context.Context, s serving, r offerRequest) struct{} {
	go s.offer(s.lifetime, call, r)
	return struct{}{}
}}

var watchStream = grpc.StreamDesc{StreamName: "Watch", ClientStreams: true, ServerStreams: true, Handler: func(server any, stream grpc.ServerStream) error {
	service, _ := server.(serving)
	// Without this, the stream would keep a stopping server waiting for good.
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	defer context.AfterFunc(service.lifetime, cancel)()
	return service.Service.Watch(ctx,
		func() (orders Orders, err error) { err = stream.RecvMsg(&orders); return orders, err },
		func(report Report) error { return stream.SendMsg(report) })
}}

// Watch opens the stream on which orders go down and reports come up.
func (n *Node) Watch(ctx context.Context) (grpc.BidiStreamingClient[Orders, Report], error) {
	stream, err := n.client.NewStream(ctx, &watchStream, "/"+nodeServiceName+"/"+watchStream.StreamName, grpc.CallContentSubtype(jsonSubtype))
	return &grpc.GenericClientStream[Orders, Report]{ClientStream: stream}, err
}

// serving is an uplink that is running.
type serving struct {
	*Uplink
	lifetime context.Context //nolint:containedctx // It ends what outlives a call.
}

var nodeServiceDescription = grpc.ServiceDesc{
	ServiceName: nodeServiceName,
	HandlerType: (*interface{ Run(context.Context) error })(nil),
	Methods:     []grpc.MethodDesc{holds.description(), statusMethod.description(), offer.description()},
	Streams:     []grpc.StreamDesc{watchStream},
}
