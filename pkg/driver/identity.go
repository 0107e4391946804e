// Package driver speaks CSI: it validates requests, calls package volume, and maps errors to codes.
package driver

import (
	"context"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"
	storage "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/headroom-csi/headroom/pkg/volume"
)

// Names that users type.
const (
	Name        = "headroom-csi.io"
	TopologyKey = Name + "/node"
)

// release is set by the linker in `make build`.
var release string

// Version returns the release, as the Makefile or the Go toolchain stamped it.
func Version() string {
	if release != "" {
		return release
	}
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
		return build.Main.Version
	}
	return "(devel)"
}

// TopologyValue returns a node's value for TopologyKey: its name, unless that is no valid label value.
func TopologyValue(node string) string {
	if len(validation.IsValidLabelValue(node)) == 0 {
		return node
	}
	return hashedPrefix + volume.NodeHash(node)
}

// hashedPrefix has an underscore, which no Kubernetes node's name has.
const hashedPrefix = "node_"

// NodeHashOf returns the Node part of the volume ids of the node with that topology value.
func NodeHashOf(topologyValue string) string {
	if hash, ok := strings.CutPrefix(topologyValue, hashedPrefix); ok {
		return hash
	}
	return volume.NodeHash(topologyValue)
}

// TopologyOf returns the topology of a node and of its volumes.
func TopologyOf(node string) *csi.Topology {
	return &csi.Topology{Segments: map[string]string{TopologyKey: TopologyValue(node)}}
}

// RunsOn reports whether the driver has registered with a node's kubelet.
func RunsOn(node storage.CSINode) bool {
	return slices.ContainsFunc(node.Spec.Drivers, func(one storage.CSINodeDriver) bool { return one.Name == Name })
}

// includes reports whether a topology, which may be absent, admits a node.
func includes(topology *csi.Topology, node string) bool {
	value, ok := topology.GetSegments()[TopologyKey]
	return !ok || strings.TrimSpace(value) == TopologyValue(node)
}

// Identity is the CSI Identity service.
type Identity struct {
	csi.UnimplementedIdentityServer
}

// GetPluginInfo implements csi.IdentityServer.
func (Identity) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: Name, VendorVersion: Version()}, nil
}

// GetPluginCapabilities implements csi.IdentityServer.
func (Identity) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	service := func(kind csi.PluginCapability_Service_Type) *csi.PluginCapability {
		return &csi.PluginCapability{Type: &csi.PluginCapability_Service_{Service: &csi.PluginCapability_Service{Type: kind}}}
	}
	online := &csi.PluginCapability_VolumeExpansion{Type: csi.PluginCapability_VolumeExpansion_ONLINE}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{
		service(csi.PluginCapability_Service_CONTROLLER_SERVICE),
		service(csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS),
		{Type: &csi.PluginCapability_VolumeExpansion_{VolumeExpansion: online}},
	}}, nil
}

// Probe implements csi.IdentityServer. A bad pool does not fail it, since a restart would not help.
func (Identity) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{Ready: wrapperspb.Bool(true)}, nil
}
