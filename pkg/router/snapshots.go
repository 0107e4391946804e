package router

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// toKeeper is toOwner for a call that names a snapshot.
func toKeeper[Request interface{ GetSnapshotId() string }, Response any](ctx context.Context, hub *Hub, call rpc[Request, Response], request Request) (none Response, err error) {
	id, err := driver.ParseSnapshotID(request.GetSnapshotId())
	if err != nil {
		return none, err
	}
	return sendTo(ctx, hub, id, call, request)
}

// CreateSnapshot implements csi.ControllerServer.
func (c *Controller) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	request, err := driver.ParseSnapshot(req)
	if err != nil {
		return nil, err
	}
	response, err := sendTo(ctx, c.Hub, request.Source, csi.ControllerClient.CreateSnapshot, req)
	// The snapshotter takes this code to mean "may still come", and would not let the VolumeSnapshot be deleted.
	if failure := status.Convert(err); failure.Code() == codes.ResourceExhausted {
		return nil, status.Error(codes.FailedPrecondition, failure.Message())
	}
	return response, err
}

// DeleteSnapshot implements csi.ControllerServer.
func (c *Controller) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	response, err := toKeeper(ctx, c.Hub, csi.ControllerClient.DeleteSnapshot, req)
	if errors.Is(err, errs.NotFound) {
		return &csi.DeleteSnapshotResponse{}, nil
	}
	return response, err
}

// GetSnapshot implements csi.ControllerServer.
func (c *Controller) GetSnapshot(ctx context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	return toKeeper(ctx, c.Hub, csi.ControllerClient.GetSnapshot, req)
}

// ListSnapshots implements csi.ControllerServer.
func (c *Controller) ListSnapshots(ctx context.Context, req *csi.ListSnapshotsRequest) (response *csi.ListSnapshotsResponse, err error) {
	switch source, sourceErr := driver.ParseID(req.GetSourceVolumeId()); {
	case req.GetSnapshotId() != "":
		response, err = toKeeper(ctx, c.Hub, csi.ControllerClient.ListSnapshots, req)
	case req.GetSourceVolumeId() == "":
		return c.listEverySnapshot(ctx, req)
	case sourceErr == nil:
		return sendTo(ctx, c.Hub, source, csi.ControllerClient.ListSnapshots, req)
	default:
		err = sourceErr
	}
	if errors.Is(err, errs.NotFound) {
		return &csi.ListSnapshotsResponse{}, nil
	}
	return response, err
}

// listEverySnapshot fails while a node that this replica has seen is away, as the list would not be whole.
func (c *Controller) listEverySnapshot(ctx context.Context, req *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	nodes := c.Hub.Nodes()
	lists := make([][]*csi.ListSnapshotsResponse_Entry, len(nodes))
	// One entry more than the page has tells where the next begins.
	share := &csi.ListSnapshotsRequest{StartingToken: req.GetStartingToken()}
	if most := req.GetMaxEntries(); most > 0 && most < math.MaxInt32 {
		share.MaxEntries = most + 1
	}
	asking, ctx := errgroup.WithContext(ctx)
	for i, node := range nodes {
		asking.Go(func() error {
			node, err := c.reachTopology(ctx, driver.TopologyValue(node.Name))
			if err != nil {
				return err
			}
			response, err := send(ctx, node, csi.ControllerClient.ListSnapshots, share)
			lists[i] = response.GetEntries()
			return err
		})
	}
	if err := asking.Wait(); err != nil {
		return nil, err
	}
	return driver.PageSnapshots(req, slices.Concat(lists...))
}
