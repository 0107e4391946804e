package driver

import (
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// The parameters that the snapshotter adds.
const (
	snapshotName      = sidecarPrefix + "volumesnapshot/name"
	snapshotNamespace = sidecarPrefix + "volumesnapshot/namespace"
)

// ParseSnapshotID reads a snapshot id.
func ParseSnapshotID(text string) (volume.ID, error) {
	if text == "" {
		return volume.ID{}, missing("snapshot_id")
	}
	return volume.ParseSnapshotID(text)
}

// ParseSnapshot validates a request to take a snapshot, as far as that needs no node.
func ParseSnapshot(req *csi.CreateSnapshotRequest) (request volume.SnapshotRequest, err error) {
	request.Name = req.GetName()
	if request.Claim, err = ownerIn(req.GetParameters(), snapshotNamespace, snapshotName); err != nil {
		return request, err
	}
	for _, key := range slices.Sorted(maps.Keys(req.GetParameters())) {
		if !strings.HasPrefix(key, sidecarPrefix) {
			return request, errs.Invalid.Errorf("a snapshot takes no parameters, and stays in its volume's pool: remove %.64q", key)
		}
	}
	request.Source, err = ParseID(req.GetSourceVolumeId(), checkName(request.Name))
	if req.GetSourceVolumeId() == "" {
		err = missing("source_volume_id")
	}
	return request, err
}

func describeSnapshot(snapshot volume.Snapshot) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId: snapshot.ID.String(), SourceVolumeId: snapshot.Source, SizeBytes: snapshot.Least,
		CreationTime: timestamppb.New(time.Unix(0, snapshot.Taken)), ReadyToUse: snapshot.Ready,
	}
}

// CreateSnapshot implements csi.ControllerServer.
func (c *Controller) CreateSnapshot(ctx context.Context, req *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	request, err := ParseSnapshot(req)
	if err != nil {
		return nil, err
	}
	snapshot, err := c.Volumes.TakeSnapshot(ctx, request)
	return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, err
}

// DeleteSnapshot implements csi.ControllerServer.
func (c *Controller) DeleteSnapshot(ctx context.Context, req *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	id, err := ParseSnapshotID(req.GetSnapshotId())
	if err == nil {
		err = c.Volumes.DeleteSnapshot(ctx, id)
	} else if errors.Is(err, errs.NotFound) {
		err = nil
	}
	return &csi.DeleteSnapshotResponse{}, err
}

// GetSnapshot implements csi.ControllerServer.
func (c *Controller) GetSnapshot(_ context.Context, req *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	id, err := ParseSnapshotID(req.GetSnapshotId())
	if err != nil {
		return nil, err
	}
	snapshot, err := c.Volumes.GetSnapshot(id)
	return &csi.GetSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, err
}

// ListSnapshots implements csi.ControllerServer.
func (c *Controller) ListSnapshots(_ context.Context, req *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	if req.GetSnapshotId() != "" {
		return c.listOneSnapshot(req)
	}
	return pageSnapshots(req, func(yield func(*csi.ListSnapshotsResponse_Entry, error) bool) {
		for snapshot, err := range c.Volumes.SnapshotsFrom(req.GetStartingToken()) {
			if (err != nil || hasSource(snapshot, req)) && !yield(&csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(snapshot)}, err) {
				return
			}
		}
	})
}

func hasSource(snapshot volume.Snapshot, req *csi.ListSnapshotsRequest) bool {
	return req.GetSourceVolumeId() == "" || volume.SameOnDisk(snapshot.Source, req.GetSourceVolumeId())
}

func (c *Controller) listOneSnapshot(req *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	var snapshot volume.Snapshot
	id, err := volume.ParseSnapshotID(req.GetSnapshotId())
	if err == nil {
		snapshot, err = c.Volumes.GetSnapshot(id)
	}
	switch {
	case errors.Is(err, errs.NotFound) || err == nil && !hasSource(snapshot, req):
		return PageSnapshots(req, nil)
	case err != nil:
		return nil, err
	}
	return PageSnapshots(req, []*csi.ListSnapshotsResponse_Entry{{Snapshot: describeSnapshot(snapshot)}})
}

func entryID(entry *csi.ListSnapshotsResponse_Entry) string {
	return entry.GetSnapshot().GetSnapshotId()
}

// PageSnapshots answers with the requested page of entries, which may be in any order.
func PageSnapshots(req *csi.ListSnapshotsRequest, entries []*csi.ListSnapshotsResponse_Entry) (*csi.ListSnapshotsResponse, error) {
	slices.SortFunc(entries, func(a, b *csi.ListSnapshotsResponse_Entry) int { return strings.Compare(entryID(a), entryID(b)) })
	return pageSnapshots(req, func(yield func(*csi.ListSnapshotsResponse_Entry, error) bool) {
		for _, entry := range entries {
			if entryID(entry) >= req.GetStartingToken() && !yield(entry, nil) {
				return
			}
		}
	})
}

func pageSnapshots(req *csi.ListSnapshotsRequest, all iter.Seq2[*csi.ListSnapshotsResponse_Entry, error]) (*csi.ListSnapshotsResponse, error) {
	entries, next, err := page(req, all, volume.ParseSnapshotID, entryID)
	return &csi.ListSnapshotsResponse{Entries: entries, NextToken: next}, err
}
