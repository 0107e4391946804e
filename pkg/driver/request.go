package driver

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// The parameters of a StorageClass, and those that the provisioner adds.
const (
	PoolParameter       = "pool"
	sidecarPrefix       = "csi.storage.k8s.io/"
	filesystemParameter = sidecarPrefix + "fstype"
	claimName           = sidecarPrefix + "pvc/name"
	claimNamespace      = sidecarPrefix + "pvc/namespace"
)

// Limits on a request. The first two are CSI's.
const (
	maxNameBytes      = 128
	maxParameterBytes = 4096
	maxClaimBytes     = 63 + 1 + 253
	maxPathBytes      = 4000
)

func missing(field string) error { return errs.Invalid.Errorf("%s is required", field) }

// need fails if a required field is absent.
func need(field string, present bool) error {
	if present {
		return nil
	}
	return missing(field)
}

// ParseID reads a volume id. The request's other checks come first, as they do not depend on the volume.
func ParseID(text string, checks ...error) (volume.ID, error) {
	if err := cmp.Or(need("volume_id", text != ""), cmp.Or(checks...)); err != nil {
		return volume.ID{}, err
	}
	return volume.ParseID(text)
}

func checkPath(field, path string) error {
	if path != "" && (!filepath.IsAbs(path) || len(path) > maxPathBytes || strings.ContainsRune(path, 0)) {
		return errs.Invalid.Errorf("%s must be an absolute path of at most %d bytes, not %.256q", field, maxPathBytes, path)
	}
	return need(field, path != "")
}

func rangeOf(capacity *csi.CapacityRange) size.Range {
	return size.Range{Required: capacity.GetRequiredBytes(), Limit: capacity.GetLimitBytes()}
}

func parseAccess(capability *csi.VolumeCapability) (access volume.Access, err error) {
	if capability == nil {
		return access, missing("volume_capability")
	}
	switch mode := capability.GetAccessMode().GetMode(); mode {
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY:
		access.ReadOnly = true
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER:
		access.Exclusive = true
	default:
		return access, errs.Invalid.Errorf("the access mode %s is not supported, as a volume lives on one node: use ReadWriteOnce or ReadWriteOncePod", mode)
	}
	if access.Block = capability.GetBlock() != nil; access.Block {
		return access, nil
	}
	mount := capability.GetMount()
	if mount == nil {
		return access, missing("an access type, block or mount,")
	}
	if name := strings.TrimSpace(mount.GetFsType()); name != "" {
		if access.Filesystem, err = fs.Named(name); err != nil {
			return access, err
		}
	}
	access.Options, err = fs.ParseOptions(mount.GetMountFlags())
	return access, err
}

// parseClass reads the kind of volume that parameters and capabilities ask for.
func parseClass(parameters map[string]string, capabilities []*csi.VolumeCapability) (volume.Request, error) {
	request, err := parseParameters(parameters)
	if err != nil {
		return request, err
	}
	blocks := 0
	for _, capability := range capabilities {
		access, err := parseAccess(capability)
		switch {
		case err != nil:
			return request, err
		case access.Block:
			blocks++
		case access.Filesystem != nil && request.Filesystem != nil && access.Filesystem != request.Filesystem:
			return request, errs.Invalid.Errorf("the request names both %s and %s: keep one", request.Filesystem.Name(), access.Filesystem.Name())
		}
		request.Filesystem = cmp.Or(request.Filesystem, access.Filesystem)
	}
	switch blocks {
	case 0:
		request.AnyFilesystem, request.Filesystem = request.Filesystem == nil, cmp.Or(request.Filesystem, fs.Ext4)
	case len(capabilities):
		request.Filesystem = nil
	default:
		return request, errs.Invalid.Errorf("a volume is either block or a filesystem: ask for one")
	}
	return request, nil
}

// ownerIn returns "namespace/name" from two of the parameters, or "". It first refuses parameters that are too long.
func ownerIn(parameters map[string]string, namespaceKey, nameKey string) (string, error) {
	bytes := 0
	for key, value := range parameters {
		if bytes += len(key) + len(value); bytes > maxParameterBytes {
			return "", errs.Invalid.Errorf("the parameters are above CSI's limit of %d bytes: remove some", maxParameterBytes)
		}
	}
	switch owner := parameters[namespaceKey] + "/" + parameters[nameKey]; {
	case len(owner) > maxClaimBytes:
		return "", errs.Invalid.Errorf("%s is longer than Kubernetes allows", nameKey)
	case parameters[nameKey] != "":
		return owner, nil
	}
	return "", nil
}

func parseParameters(parameters map[string]string) (request volume.Request, err error) {
	if request.Claim, err = ownerIn(parameters, claimNamespace, claimName); err != nil {
		return request, err
	}
	for _, typed := range slices.Sorted(maps.Keys(parameters)) {
		switch key, value := strings.ToLower(strings.TrimSpace(typed)), strings.TrimSpace(parameters[typed]); {
		case key == PoolParameter && request.Pool != "":
			return request, errs.Invalid.Errorf("the parameter pool is given twice: keep one")
		case key == PoolParameter:
			request.Pool = pool.CleanName(value)
		case key == filesystemParameter && value != "":
			if request.Filesystem, err = fs.Named(value); err != nil {
				return request, err
			}
		case !strings.HasPrefix(key, sidecarPrefix):
			return request, errs.Invalid.Errorf("there is no parameter %.64q: did you mean %q?", typed, errs.Nearest(key, []string{PoolParameter, filesystemParameter}))
		}
	}
	request.Pool = cmp.Or(request.Pool, pool.DefaultName)
	return request, nil
}

func checkName(name string) error {
	if len(name) > maxNameBytes {
		return errs.Invalid.Errorf("the name is above CSI's limit of %d bytes: shorten it", maxNameBytes)
	}
	return need("name", name != "")
}

func parseSource(source *csi.VolumeContentSource) (*volume.ID, error) {
	if source == nil {
		return nil, nil
	}
	id, err := ParseID(source.GetVolume().GetVolumeId())
	if source.GetVolume() == nil {
		id, err = ParseSnapshotID(source.GetSnapshot().GetSnapshotId())
	}
	if err != nil {
		return nil, fmt.Errorf("volume_content_source: %w", err)
	}
	return &id, nil
}

// ParseCreate validates a request to create a volume, as far as that needs no node.
func ParseCreate(req *csi.CreateVolumeRequest) (volume.Request, error) {
	request, err := parseClass(req.GetParameters(), req.GetVolumeCapabilities())
	source, sourceErr := parseSource(req.GetVolumeContentSource())
	request.Name, request.Size, request.Source = req.GetName(), rangeOf(req.GetCapacityRange()), source
	if len(req.GetMutableParameters()) > 0 {
		err = errs.Invalid.Errorf("there are no mutable parameters: remove the VolumeAttributesClass")
	}
	return request, cmp.Or(checkName(request.Name), need("volume_capabilities", len(req.GetVolumeCapabilities()) > 0), err, request.Size.Validate(), sourceErr)
}
