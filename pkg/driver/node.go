package driver

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// Node is the CSI Node service.
type Node struct {
	csi.UnimplementedNodeServer
	Volumes *volume.Manager
	// KubeletDir, if set, is the only directory whose mounts reach the host.
	KubeletDir string
}

// NodeGetCapabilities implements csi.NodeServer.
func (*Node) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	response := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
	} {
		response.Capabilities = append(response.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return response, nil
}

// NodeGetInfo implements csi.NodeServer.
func (n *Node) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: n.Volumes.Node(), AccessibleTopology: TopologyOf(n.Volumes.Node())}, nil
}

// NodeStageVolume implements csi.NodeServer.
func (n *Node) NodeStageVolume(ctx context.Context, req *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	access, accessErr := parseAccess(req.GetVolumeCapability())
	id, err := ParseID(req.GetVolumeId(), checkPath("staging_target_path", req.GetStagingTargetPath()), accessErr, n.checkShared(req.GetStagingTargetPath()))
	if err != nil {
		return nil, err
	}
	return &csi.NodeStageVolumeResponse{}, n.Volumes.Stage(ctx, id, filepath.Clean(req.GetStagingTargetPath()), access)
}

// ignoreNotFound is for undoing a mount. Nothing was ever mounted under an id that is not ours, and kubelet would ask for ever.
func ignoreNotFound(err error) error {
	if errors.Is(err, errs.NotFound) {
		return nil
	}
	return err
}

// NodeUnstageVolume implements csi.NodeServer.
func (n *Node) NodeUnstageVolume(ctx context.Context, req *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	id, err := ParseID(req.GetVolumeId(), checkPath("staging_target_path", req.GetStagingTargetPath()))
	if err != nil {
		return &csi.NodeUnstageVolumeResponse{}, ignoreNotFound(err)
	}
	return &csi.NodeUnstageVolumeResponse{}, n.Volumes.Unstage(ctx, id, filepath.Clean(req.GetStagingTargetPath()))
}

// NodePublishVolume implements csi.NodeServer.
func (n *Node) NodePublishVolume(ctx context.Context, req *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	staging, target := req.GetStagingTargetPath(), req.GetTargetPath()
	stagingErr := checkPath("staging_target_path", staging)
	if staging == "" {
		stagingErr = errs.Precondition.Errorf("%w: stage the volume first", stagingErr)
	}
	access, accessErr := parseAccess(req.GetVolumeCapability())
	id, err := ParseID(req.GetVolumeId(), checkPath("target_path", target), accessErr, stagingErr, n.checkShared(target))
	if err != nil {
		return nil, err
	}
	access.ReadOnly = access.ReadOnly || req.GetReadonly()
	return &csi.NodePublishVolumeResponse{}, n.Volumes.Publish(ctx, id, filepath.Clean(staging), filepath.Clean(target), access)
}

// NodeUnpublishVolume implements csi.NodeServer.
func (n *Node) NodeUnpublishVolume(_ context.Context, req *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	id, err := ParseID(req.GetVolumeId(), checkPath("target_path", req.GetTargetPath()))
	if err != nil {
		return &csi.NodeUnpublishVolumeResponse{}, ignoreNotFound(err)
	}
	return &csi.NodeUnpublishVolumeResponse{}, n.Volumes.Unpublish(id, filepath.Clean(req.GetTargetPath()))
}

// NodeGetVolumeStats implements csi.NodeServer.
func (n *Node) NodeGetVolumeStats(_ context.Context, req *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	id, err := ParseID(req.GetVolumeId(), need("volume_path", req.GetVolumePath() != ""))
	if err != nil {
		return nil, err
	}
	usage, err := n.Volumes.Usage(id, filepath.Clean(req.GetVolumePath()))
	if err != nil {
		return nil, err
	}
	response := &csi.NodeGetVolumeStatsResponse{}
	add := func(unit csi.VolumeUsage_Unit, count fs.Count) {
		if count.Total > 0 {
			response.Usage = append(response.Usage, &csi.VolumeUsage{Unit: unit, Total: count.Total, Used: count.Used, Available: count.Available})
		}
	}
	add(csi.VolumeUsage_BYTES, usage.Bytes)
	add(csi.VolumeUsage_INODES, usage.Inodes)
	return response, nil
}

// NodeExpandVolume implements csi.NodeServer.
func (n *Node) NodeExpandVolume(ctx context.Context, req *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	want := rangeOf(req.GetCapacityRange())
	id, err := ParseID(req.GetVolumeId(), need("volume_path", req.GetVolumePath() != ""))
	if err != nil {
		return nil, err
	}
	if err := checkOptionalAccess(n.Volumes, id, req.GetVolumeCapability()); err != nil {
		return nil, err
	}
	if err := n.Volumes.CheckMounted(id, filepath.Clean(req.GetVolumePath())); err != nil {
		return nil, err
	}
	growth, err := n.Volumes.Grow(ctx, id, want, volume.DeviceAndFilesystem)
	if err == nil {
		err = growth.Pending
	}
	// On any other code, kubelet would keep the pod from a volume that is mounted and whole.
	if err != nil && !errors.As(err, new(errs.Kind)) {
		err = errs.Precondition.Errorf("%w", err)
	}
	return &csi.NodeExpandVolumeResponse{CapacityBytes: grownTo(want, growth)}, err
}
