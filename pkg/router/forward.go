package router

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// capacityGrace is how long an absent node keeps its published capacity, so that a restart does not turn pods away.
const capacityGrace = 30 * time.Second

// capacityTimeout keeps a slow node from holding up the polls of the others. It keeps its published figure.
const capacityTimeout = 10 * time.Second

// Controller is the CSI Controller service of a cluster. It holds no volumes and forwards each call.
type Controller struct {
	csi.UnimplementedControllerServer
	Hub *Hub
	// Claims, if set, is asked whether a copy is still wanted.
	Claims coreclient.PersistentVolumeClaimsGetter
	// undecided maps the name of a volume to the *Node whose answer to its creation never came.
	undecided sync.Map
}

// ControllerGetCapabilities implements csi.ControllerServer. Listing volumes is left out: with a node away, no list is whole.
func (*Controller) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return driver.ControllerCapabilities(), nil
}

type rpc[Request, Response any] func(csi.ControllerClient, context.Context, Request, ...grpc.CallOption) (Response, error)

// send names the node in the errors that the connection, rather than the node, gave.
func send[Request, Response any](ctx context.Context, node *Node, call rpc[Request, Response], request Request) (Response, error) {
	response, err := call(node.csi(), ctx, request)
	failure, where := status.Convert(err), fmt.Sprintf("node %q", node.Name)
	if cut := failure.Code() == codes.Unavailable || failure.Code() == codes.Canceled; cut && !strings.Contains(failure.Message(), where) {
		return response, errs.Unavailable.Errorf("the connection to %s was lost during the call, which will be repeated: %s", where, failure.Message())
	}
	return response, err
}

// toOwner sends a call to the node in its volume's id, and never to another.
func toOwner[Request interface{ GetVolumeId() string }, Response any](ctx context.Context, hub *Hub, call rpc[Request, Response], request Request) (none Response, err error) {
	id, err := driver.ParseID(request.GetVolumeId())
	if err != nil {
		return none, err
	}
	return sendTo(ctx, hub, id, call, request)
}

func sendTo[Request, Response any](ctx context.Context, hub *Hub, id volume.ID, call rpc[Request, Response], request Request) (none Response, err error) {
	node, err := hub.reach(ctx, id.Node, "the volume's node (see its PersistentVolume's node affinity)")
	if err != nil {
		return none, err
	}
	return send(ctx, node, call, request)
}

// DeleteVolume implements csi.ControllerServer.
func (c *Controller) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	response, err := toOwner(ctx, c.Hub, csi.ControllerClient.DeleteVolume, req)
	if errors.Is(err, errs.NotFound) {
		return &csi.DeleteVolumeResponse{}, nil
	}
	return response, err
}

// ControllerExpandVolume implements csi.ControllerServer.
func (c *Controller) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	return toOwner(ctx, c.Hub, csi.ControllerClient.ControllerExpandVolume, req)
}

// ControllerGetVolume implements csi.ControllerServer.
func (c *Controller) ControllerGetVolume(ctx context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	return toOwner(ctx, c.Hub, csi.ControllerClient.ControllerGetVolume, req)
}

// ControllerGetVolumeHealth implements csi.ControllerServer.
func (c *Controller) ControllerGetVolumeHealth(ctx context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	return toOwner(ctx, c.Hub, csi.ControllerClient.ControllerGetVolumeHealth, req)
}

// ValidateVolumeCapabilities implements csi.ControllerServer.
func (c *Controller) ValidateVolumeCapabilities(ctx context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	if len(req.GetVolumeCapabilities()) == 0 {
		return nil, errs.Invalid.Errorf("volume_capabilities is required")
	}
	return toOwner(ctx, c.Hub, csi.ControllerClient.ValidateVolumeCapabilities, req)
}

// GetCapacity implements csi.ControllerServer.
func (c *Controller) GetCapacity(ctx context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, capacityTimeout)
	defer cancel()
	nodes := c.Hub.Nodes()
	if value, ok := req.GetAccessibleTopology().GetSegments()[driver.TopologyKey]; ok {
		node, err := c.reachTopology(ctx, value)
		if err != nil && time.Since(node.Since) < capacityGrace {
			return nil, err
		}
		nodes = []*Node{node}
	}
	sum := &csi.GetCapacityResponse{MaximumVolumeSize: wrapperspb.Int64(0)}
	for _, node := range nodes {
		if !node.Connected() {
			continue
		}
		one, err := send(ctx, node, csi.ControllerClient.GetCapacity, req)
		// With no capacity published, a mistyped class would look like a full cluster and its own error would never show.
		if status.Code(err) == codes.InvalidArgument {
			one, err = send(ctx, node, csi.ControllerClient.GetCapacity, &csi.GetCapacityRequest{})
		}
		if err != nil {
			return nil, err
		}
		sum.AvailableCapacity += one.GetAvailableCapacity()
		sum.MaximumVolumeSize.Value = max(sum.GetMaximumVolumeSize().GetValue(), one.GetMaximumVolumeSize().GetValue())
	}
	return sum, nil
}

func (c *Controller) reachTopology(ctx context.Context, value string) (*Node, error) {
	return c.Hub.reach(ctx, driver.NodeHashOf(value), fmt.Sprintf("node %.63q", value))
}
