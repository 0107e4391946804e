package driver

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

func healthOf(volumes *volume.Manager, volumeID string) (*csi.VolumeHealth, error) {
	id, err := ParseID(volumeID)
	if err != nil {
		return nil, err
	}
	examination, health := volumes.Examine(id), &csi.VolumeHealth{VolumeId: volumeID}
	for _, finding := range examination.Findings {
		entry := &csi.VolumeHealth_VolumeHealthEntry{Status: csi.VolumeHealthErrorType_INACCESSIBLE, Reason: string(finding.Reason), Message: finding.Message}
		switch {
		case finding.Reason == volume.VolumeMissing && examination.Key == "":
			return nil, errs.NotFound.Errorf("%s", finding.Message)
		case finding.Reason == volume.VolumeMissing:
			entry.Status = csi.VolumeHealthErrorType_DATA_LOSS
		case finding.Usable:
			entry.Status = csi.VolumeHealthErrorType_DEGRADED
		}
		health.HealthStatuses = append(health.HealthStatuses, entry)
	}
	return health, nil
}

// ControllerGetVolumeHealth implements csi.ControllerServer.
func (c *Controller) ControllerGetVolumeHealth(_ context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	health, err := healthOf(c.Volumes, req.GetVolumeId())
	return &csi.ControllerGetVolumeHealthResponse{VolumeHealth: health}, err
}

// NodeGetVolumeHealth implements csi.NodeServer.
func (n *Node) NodeGetVolumeHealth(_ context.Context, req *csi.NodeGetVolumeHealthRequest) (*csi.NodeGetVolumeHealthResponse, error) {
	health, err := healthOf(n.Volumes, req.GetVolumeId())
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: health}, err
}
