package router

import (
	"context"
	"encoding/json"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
)

// NodeService is what a node serves beside CSI. Its messages are JSON, so that
// either end can gain a field before the other.
type NodeService interface {
	// Holds reports whether the node has, or is making, the volume with that name.
	Holds(name string) bool
	Status() NodeStatus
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
	serve func(NodeService, Request) Response
}

func (m method[Request, Response]) description() grpc.MethodDesc {
	return grpc.MethodDesc{MethodName: m.name, Handler: func(server any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		var request Request
		if err := decode(&request); err != nil {
			return nil, err
		}
		service, _ := server.(NodeService)
		return m.serve(service, request), nil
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
)

var holds = method[holdsRequest, holdsResponse]{"Holds", func(s NodeService, r holdsRequest) holdsResponse {
	return holdsResponse{s.Holds(r.Name)}
}}

var statusMethod = method[struct{}, NodeStatus]{"Status", func(s NodeService, _ struct{}) NodeStatus { return s.Status() }}

var watchStream = grpc.StreamDesc{StreamName: "Watch", ClientStreams: true, ServerStreams: true, Handler: func(server any, stream grpc.ServerStream) error {
	service, _ := server.(NodeService)
	return service.Watch(stream.Context(),
		func() (orders Orders, err error) { err = stream.RecvMsg(&orders); return orders, err },
		func(report Report) error { return stream.SendMsg(report) })
}}

// Watch opens the stream on which orders go down and reports come up.
func (n *Node) Watch(ctx context.Context) (grpc.BidiStreamingClient[Orders, Report], error) {
	stream, err := n.client.NewStream(ctx, &watchStream, "/"+nodeServiceName+"/"+watchStream.StreamName, grpc.CallContentSubtype(jsonSubtype))
	return &grpc.GenericClientStream[Orders, Report]{ClientStream: stream}, err
}

// untilDone ends a service's streams with a context. They would keep a stopping server waiting for good.
type untilDone struct {
	NodeService
	done context.Context //nolint:containedctx // It is the service's lifetime.
}

func (u untilDone) Watch(ctx context.Context, receive func() (Orders, error), send func(Report) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(u.done, cancel)()
	return u.NodeService.Watch(ctx, receive, send)
}

var nodeServiceDescription = grpc.ServiceDesc{
	ServiceName: nodeServiceName,
	HandlerType: (*NodeService)(nil),
	Methods:     []grpc.MethodDesc{holds.description(), statusMethod.description()},
	Streams:     []grpc.StreamDesc{watchStream},
}
