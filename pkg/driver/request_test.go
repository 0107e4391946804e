package driver

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

func createRequest(filesystem string, parameters map[string]string) *csi.CreateVolumeRequest {
	return &csi.CreateVolumeRequest{Name: "a", Parameters: parameters, VolumeCapabilities: []*csi.VolumeCapability{{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: filesystem}},
	}}}
}

func TestParseCreate(t *testing.T) {
	got, err := ParseCreate(createRequest("", nil))
	require.NoError(t, err)
	require.Equal(t, volume.Request{Name: "a", Pool: "default", Filesystem: fs.Ext4, AnyFilesystem: true}, got)

	got, err = ParseCreate(createRequest(" XFS ", map[string]string{"Pool": " Fast ", claimName: "data", claimNamespace: "shop"}))
	require.NoError(t, err)
	require.Equal(t, volume.Request{Name: "a", Pool: "fast", Claim: "shop/data", Filesystem: fs.XFS}, got)

	for phrase, request := range map[string]*csi.CreateVolumeRequest{
		"use ext4 or xfs":                           createRequest("btrfs", nil),
		`did you mean "pool"`:                       createRequest("", map[string]string{"pol": "a"}),
		`did you mean "csi.storage.k8s.io/fstype"?`: createRequest("", map[string]string{"fsType": "xfs"}),
		"both xfs and ext4":                         createRequest("ext4", map[string]string{filesystemParameter: "xfs"}),
		"given twice":                               createRequest("", map[string]string{"pool": "a", "POOL": "b"}),
		"4096 bytes":                                createRequest("", map[string]string{"pool": strings.Repeat("a", 5000)}),
	} {
		_, err := ParseCreate(request)
		require.ErrorIs(t, err, errs.Invalid)
		require.ErrorContains(t, err, phrase)
	}
}

func TestCodesThatTheSidecarsActOn(t *testing.T) {
	const create, expand = csi.Controller_CreateVolume_FullMethodName, csi.Controller_ControllerExpandVolume_FullMethodName
	require.Equal(t, codes.ResourceExhausted, codeOf(create, errs.NoSpace))
	require.Equal(t, codes.OutOfRange, codeOf(expand, errs.NoSpace))
	require.Equal(t, codes.DeadlineExceeded, codeOf(create, fmt.Errorf("waiting: %w", context.DeadlineExceeded)))
	require.Equal(t, codes.Internal, codeOf(create, errors.New("unexpected")))
	require.Equal(t, codes.InvalidArgument, codeOf(create, errs.Invalid.Errorf("%w", errs.Precondition)), "the outermost kind counts")
	for kind := range kindCodes {
		require.NotEqual(t, codes.FailedPrecondition, codeOf(expand, kind))
	}
}

func TestTopologyValueIsALabelValue(t *testing.T) {
	require.Equal(t, "node-1.example", TopologyValue("node-1.example"))
	long := strings.Repeat("n", 200)
	require.Empty(t, validation.IsValidLabelValue(TopologyValue(long)))
	require.NotEqual(t, TopologyValue(long), TopologyValue(long+"n"))
}

func FuzzID(f *testing.F) {
	f.Add(volume.ID{Node: volume.NodeHash("a"), Pool: strings.Repeat("P", 32), Key: volume.KeyOf("b")}.String())
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := ParseID(text); err == nil {
			require.True(t, id.Key.Valid())
			require.Equal(t, text, id.String())
		}
	})
}
