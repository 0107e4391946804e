package driver

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// UnwantedKey in the metadata of CreateVolume says that the claim has been deleted. CSI has no call to end a creation.
const UnwantedKey = "headroom-unwanted"

// Controller is the CSI Controller service for the volumes of one node.
type Controller struct {
	csi.UnimplementedControllerServer
	Volumes *volume.Manager
	// Reach is how much ControllerExpandVolume does. NodeExpandVolume does the rest.
	Reach volume.Reach
	// Clustered says that other nodes may have the pools that this one lacks.
	Clustered bool
	// Elsewhere, if set, returns the way to a source on another node that comes with a call, or nil.
	Elsewhere func(call context.Context) volume.Opener
}

// ControllerCapabilities lists what every Controller service does, and the given extras.
func ControllerCapabilities(extras ...csi.ControllerServiceCapability_RPC_Type) *csi.ControllerGetCapabilitiesResponse {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, kind := range append(extras,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_GET_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME,
		csi.ControllerServiceCapability_RPC_GET_VOLUME,
		csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH,
		csi.ControllerServiceCapability_RPC_GET_CAPACITY,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME,
		csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	) {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}},
		})
	}
	return response
}

// ControllerGetCapabilities implements csi.ControllerServer.
func (*Controller) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	return ControllerCapabilities(csi.ControllerServiceCapability_RPC_LIST_VOLUMES), nil
}

func (c *Controller) describe(info volume.Info) *csi.Volume {
	described := &csi.Volume{VolumeId: info.ID.String(), CapacityBytes: info.Size, AccessibleTopology: []*csi.Topology{TopologyOf(c.Volumes.Node())}}
	if source, err := volume.ParseAnyID(info.Source); source.Snapshot {
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: info.Source}}}
	} else if err == nil {
		described.ContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: info.Source}}}
	}
	return described
}

// CreateVolume implements csi.ControllerServer.
func (c *Controller) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	request, err := ParseCreate(req)
	if err != nil {
		return nil, err
	}
	requisite := req.GetAccessibilityRequirements().GetRequisite()
	if len(requisite) > 0 && !slices.ContainsFunc(requisite, func(t *csi.Topology) bool { return includes(t, c.Volumes.Node()) }) {
		return nil, errs.NoSpace.Errorf("the requisite topology leaves this node out: ask a node that it includes")
	}
	if c.Elsewhere != nil {
		request.Elsewhere = c.Elsewhere(ctx)
	}
	request.Unwanted = len(metadata.ValueFromIncomingContext(ctx, UnwantedKey)) > 0
	info, err := c.Volumes.Create(ctx, request)
	if c.Clustered && errors.Is(err, errs.NoPool) {
		return nil, errs.NoSpace.Errorf("%w", err)
	}
	if err != nil {
		return nil, err
	}
	return &csi.CreateVolumeResponse{Volume: c.describe(info)}, nil
}

// DeleteVolume implements csi.ControllerServer.
func (c *Controller) DeleteVolume(ctx context.Context, req *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	id, err := ParseID(req.GetVolumeId())
	if err == nil {
		err = c.Volumes.Delete(ctx, id)
	} else if errors.Is(err, errs.NotFound) {
		err = nil
	}
	return &csi.DeleteVolumeResponse{}, err
}

// ControllerExpandVolume implements csi.ControllerServer.
func (c *Controller) ControllerExpandVolume(ctx context.Context, req *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	want := rangeOf(req.GetCapacityRange())
	id, err := ParseID(req.GetVolumeId(), need("capacity_range", want != size.Range{}))
	if err != nil {
		return nil, err
	}
	if err := checkOptionalAccess(c.Volumes, id, req.GetVolumeCapability()); err != nil {
		return nil, err
	}
	growth, err := c.Volumes.Grow(ctx, id, want, c.Reach)
	if err != nil {
		return nil, err
	}
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: grownTo(want, growth), NodeExpansionRequired: growth.Pending != nil}, nil
}

// grownTo answers with the size that was asked for. Given more, kubelet polls the claim for as long as its pod lives.
func grownTo(want size.Range, growth volume.Growth) int64 { return cmp.Or(want.Required, growth.Size) }

func checkOptionalAccess(volumes *volume.Manager, id volume.ID, capability *csi.VolumeCapability) error {
	if capability == nil {
		return nil
	}
	info, err := volumes.Get(id)
	if err != nil || info.Problem != nil {
		return cmp.Or(err, info.Problem)
	}
	if err := checkCapability(info, capability); err != nil {
		return errs.Invalid.Errorf("%w", err)
	}
	return nil
}

func checkCapability(info volume.Info, capability *csi.VolumeCapability) error {
	access, err := parseAccess(capability)
	if err != nil {
		return err
	}
	return info.CheckAccess(access)
}

// ValidateVolumeCapabilities implements csi.ControllerServer.
func (c *Controller) ValidateVolumeCapabilities(_ context.Context, req *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	id, err := ParseID(req.GetVolumeId(), need("volume_capabilities", len(req.GetVolumeCapabilities()) > 0))
	if err != nil {
		return nil, err
	}
	info, err := c.Volumes.Get(id)
	if err != nil {
		return nil, err
	}
	if objection := objectionTo(info, req); objection != nil {
		return &csi.ValidateVolumeCapabilitiesResponse{Message: objection.Error()}, nil //nolint:nilerr // An objection is this call's answer.
	}
	return &csi.ValidateVolumeCapabilitiesResponse{Confirmed: &csi.ValidateVolumeCapabilitiesResponse_Confirmed{
		VolumeCapabilities: req.GetVolumeCapabilities(), Parameters: req.GetParameters(), VolumeContext: req.GetVolumeContext(),
	}}, nil
}

func objectionTo(info volume.Info, req *csi.ValidateVolumeCapabilitiesRequest) error {
	class, err := parseParameters(req.GetParameters())
	if err == nil && len(req.GetParameters()) > 0 && class.Pool != info.Pool {
		return errs.Invalid.Errorf("the volume is in pool %q, not %q", info.Pool, class.Pool)
	}
	for _, capability := range req.GetVolumeCapabilities() {
		err = cmp.Or(err, checkCapability(info, capability))
	}
	return err
}

// ControllerGetVolume implements csi.ControllerServer.
func (c *Controller) ControllerGetVolume(_ context.Context, req *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	id, err := ParseID(req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	info, err := c.Volumes.Get(id)
	if err != nil {
		return nil, err
	}
	return &csi.ControllerGetVolumeResponse{Volume: c.describe(info), Status: &csi.ControllerGetVolumeResponse_VolumeStatus{}}, nil
}

// ListVolumes implements csi.ControllerServer.
func (c *Controller) ListVolumes(_ context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	infos, next, err := page(req, c.Volumes.VolumesFrom(req.GetStartingToken()), volume.ParseID, func(info volume.Info) string { return info.ID.String() })
	entries := make([]*csi.ListVolumesResponse_Entry, len(infos))
	for i, info := range infos {
		entries[i] = &csi.ListVolumesResponse_Entry{Volume: c.describe(info)}
	}
	return &csi.ListVolumesResponse{Entries: entries, NextToken: next}, err
}

// GetCapacity implements csi.ControllerServer. A pool that is absent or unavailable has none.
func (c *Controller) GetCapacity(_ context.Context, req *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	class, err := parseClass(req.GetParameters(), withAccessMode(req.GetVolumeCapabilities()))
	if err != nil {
		return nil, err
	}
	var room int64
	if p, err := c.Volumes.Pools().Named(class.Pool); err == nil && includes(req.GetAccessibleTopology(), c.Volumes.Node()) {
		room, _ = p.Room(pool.ForNewVolume)
	}
	least, most := class.Sizes()
	if room < least || c.Volumes.CheckFilesystem(class.Filesystem) != nil {
		room = 0
	}
	return &csi.GetCapacityResponse{AvailableCapacity: room, MaximumVolumeSize: wrapperspb.Int64(min(room, most))}, nil
}

// withAccessMode drops the placeholder, with no access mode, that the provisioner sends when it polls.
func withAccessMode(capabilities []*csi.VolumeCapability) []*csi.VolumeCapability {
	return slices.DeleteFunc(slices.Clone(capabilities), func(capability *csi.VolumeCapability) bool {
		return capability.GetAccessMode().GetMode() == csi.VolumeCapability_AccessMode_UNKNOWN
	})
}
