package rig

import (
	"context"
	"crypto/rand"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/size"
)

// Capability asks for a volume of that content that many targets on one node may write to.
func Capability(content string, mountFlags ...string) *csi.VolumeCapability {
	capability := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER}}
	if content == Block {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	} else {
		capability.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: content, MountFlags: mountFlags}}
	}
	return capability
}

// Volume makes the calls for one volume that a container orchestrator would.
// Its methods that return no error require success.
type Volume struct {
	Name, ID, Content string
	// Size is the last that the driver acknowledged, or before that the size to ask for.
	Size            int64
	Capability      *csi.VolumeCapability
	Source          *csi.VolumeContentSource
	Parameters      map[string]string
	Staging, Target string
	Context         context.Context //nolint:containedctx // Lets a test cancel any of the calls.

	d *Driver
}

func randomName() string { return rand.Text()[:10] }

// Plan describes a volume without creating it.
func (d *Driver) Plan(content string, bytes int64) *Volume {
	name := "pvc-" + randomName()
	return &Volume{
		d: d, Name: name, Content: content, Size: bytes, Capability: Capability(content), Context: context.Background(),
		// The spaces keep every test honest about paths.
		Staging: filepath.Join(d.Dir, name, "staging dir"), Target: filepath.Join(d.Dir, name, "target dir"),
	}
}

// Create creates a volume in the default pool.
func (d *Driver) Create(content string, bytes int64) *Volume {
	d.t.Helper()
	return d.Plan(content, bytes).Made()
}

// CreateRequest returns what Create sends.
func (v *Volume) CreateRequest() *csi.CreateVolumeRequest {
	request := &csi.CreateVolumeRequest{
		Name: v.Name, CapacityRange: &csi.CapacityRange{RequiredBytes: v.Size},
		VolumeCapabilities: []*csi.VolumeCapability{v.Capability}, Parameters: v.Parameters, VolumeContentSource: v.Source,
	}
	if v.d.Topology != nil {
		request.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: []*csi.Topology{v.d.Topology}}
	}
	return request
}

// Create calls CreateVolume.
func (v *Volume) Create() error {
	response, err := v.d.CreateVolume(v.Context, v.CreateRequest())
	if err == nil {
		v.ID, v.Size = response.GetVolume().GetVolumeId(), response.GetVolume().GetCapacityBytes()
	}
	return err
}

// Delete calls DeleteVolume.
func (v *Volume) Delete() error {
	_, err := v.d.DeleteVolume(v.Context, &csi.DeleteVolumeRequest{VolumeId: v.ID})
	return err
}

// makeDir does the caller's part of a mount. A path that a test has spoiled is left for the driver to refuse.
func (v *Volume) makeDir(path string) {
	if strings.HasPrefix(path, v.d.Dir) {
		_ = os.MkdirAll(path, 0o750)
	}
}

// Stage calls NodeStageVolume.
func (v *Volume) Stage() error {
	v.makeDir(v.Staging)
	_, err := v.d.NodeStageVolume(v.Context, &csi.NodeStageVolumeRequest{VolumeId: v.ID, StagingTargetPath: v.Staging, VolumeCapability: v.Capability})
	return err
}

// Unstage calls NodeUnstageVolume.
func (v *Volume) Unstage() error {
	_, err := v.d.NodeUnstageVolume(v.Context, &csi.NodeUnstageVolumeRequest{VolumeId: v.ID, StagingTargetPath: v.Staging})
	return err
}

// PublishAt calls NodePublishVolume.
func (v *Volume) PublishAt(target string, readOnly bool) error {
	v.makeDir(filepath.Dir(target))
	_, err := v.d.NodePublishVolume(v.Context, &csi.NodePublishVolumeRequest{
		VolumeId: v.ID, StagingTargetPath: v.Staging, TargetPath: target, VolumeCapability: v.Capability, Readonly: readOnly,
	})
	return err
}

// UnpublishAt calls NodeUnpublishVolume.
func (v *Volume) UnpublishAt(target string) error {
	_, err := v.d.NodeUnpublishVolume(v.Context, &csi.NodeUnpublishVolumeRequest{VolumeId: v.ID, TargetPath: target})
	return err
}

// Publish publishes at Target.
func (v *Volume) Publish() error { return v.PublishAt(v.Target, false) }

// Unpublish unpublishes from Target.
func (v *Volume) Unpublish() error { return v.UnpublishAt(v.Target) }

// Expand calls ControllerExpandVolume, and reports whether node expansion is required.
func (v *Volume) Expand(bytes int64) (bool, error) {
	response, err := v.d.ControllerExpandVolume(v.Context, &csi.ControllerExpandVolumeRequest{VolumeId: v.ID, CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}})
	if err == nil {
		require.Equal(v.d.t, bytes, response.GetCapacityBytes(), "the answer must be the size that was asked for")
		v.Size = max(v.Size, bytes)
	}
	return response.GetNodeExpansionRequired(), err
}

// NodeExpand calls NodeExpandVolume as csi-sanity does, with no staging path and no capability.
func (v *Volume) NodeExpand() error {
	_, err := v.d.NodeExpandVolume(v.Context, &csi.NodeExpandVolumeRequest{VolumeId: v.ID, VolumePath: v.Target, CapacityRange: &csi.CapacityRange{RequiredBytes: v.Size}})
	return err
}

// Stats calls NodeGetVolumeStats.
func (v *Volume) Stats() ([]*csi.VolumeUsage, error) {
	response, err := v.d.NodeGetVolumeStats(v.Context, &csi.NodeGetVolumeStatsRequest{VolumeId: v.ID, VolumePath: v.Target})
	return response.GetUsage(), err
}

// Grow grows the volume in one step.
func (v *Volume) Grow(bytes int64) {
	v.d.t.Helper()
	pending, err := v.Expand(bytes)
	require.NoError(v.d.t, err)
	require.False(v.d.t, pending, "node expansion is required")
}

// Mount stages and publishes.
func (v *Volume) Mount() *Volume {
	v.d.t.Helper()
	require.NoError(v.d.t, v.Stage())
	require.NoError(v.d.t, v.Publish())
	return v
}

// Unmount unpublishes and unstages.
func (v *Volume) Unmount() {
	v.d.t.Helper()
	require.NoError(v.d.t, v.Unpublish())
	require.NoError(v.d.t, v.Unstage())
}

// DataPath returns where a Writer should write: the device, or a file on the filesystem.
func (v *Volume) DataPath() string {
	if v.Content == Block {
		return v.Target
	}
	return filepath.Join(v.Target, "data")
}

// Path returns the volume's image or device in the default pool.
func (v *Volume) Path() string { return v.d.Pool.PathOf(v.ID) }

// Length returns the length of a file or a device.
func Length(t T, path string) int64 {
	t.Helper()
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	length, err := file.Seek(0, io.SeekEnd)
	require.NoError(t, err)
	return length
}

// Statfs calls statfs.
func Statfs(t T, path string) (stat unix.Statfs_t) {
	t.Helper()
	require.NoError(t, unix.Statfs(path, &stat))
	return stat
}

// Seen returns the size that a program sees at Target.
func (v *Volume) Seen() int64 {
	v.d.t.Helper()
	if v.Content == Block {
		return Length(v.d.t, v.Target)
	}
	stat := Statfs(v.d.t, v.Target)
	return int64(stat.Blocks) * stat.Frsize
}

// RequireSeen checks that a program at Target sees Size, less a filesystem's own needs.
func (v *Volume) RequireSeen() {
	v.d.t.Helper()
	overhead := map[string]int64{XFS: 65*size.MiB + v.Size/200, Ext4: min(v.Size/4, 64*size.MiB) + 3*size.MiB + v.Size/50}[v.Content]
	seen := v.Seen()
	require.GreaterOrEqual(v.d.t, seen, v.Size-overhead)
	require.Less(v.d.t, seen, v.Size+4*size.MiB)
}

// Fsck checks an unmounted filesystem without changing it.
func (v *Volume) Fsck() {
	v.d.t.Helper()
	switch v.Content {
	case Ext4:
		Run(v.d.t, "e2fsck", "-f", "-n", v.Path())
	case XFS:
		Run(v.d.t, "xfs_repair", "-n", "-P", v.Path())
	}
}

// Health calls NodeGetVolumeHealth, and returns each entry as "STATUS Reason: message".
func (v *Volume) Health() (health string) {
	v.d.t.Helper()
	response, err := v.d.NodeGetVolumeHealth(v.Context, &csi.NodeGetVolumeHealthRequest{VolumeId: v.ID})
	require.NoError(v.d.t, err)
	for _, entry := range response.GetVolumeHealth().GetHealthStatuses() {
		health += entry.GetStatus().String() + " " + entry.GetReason() + ": " + entry.GetMessage() + "\n"
	}
	return health
}

// SuperblockSize asks the standard tools for the size of an unmounted filesystem.
func (v *Volume) SuperblockSize() int64 {
	v.d.t.Helper()
	command := []string{"dumpe2fs", "-h", v.Path()}
	if v.Content == XFS {
		command = []string{"xfs_db", "-r", "-c", "sb 0", "-c", "print dblocks", v.Path()}
	}
	match := blockCount.FindStringSubmatch(Run(v.d.t, command...))
	require.NotNil(v.d.t, match)
	blocks, err := strconv.ParseInt(match[1], 10, 64)
	require.NoError(v.d.t, err)
	return blocks * 4096
}

var blockCount = regexp.MustCompile(`(?m)^(?:Block count:|dblocks =) +(\d+)$`)
