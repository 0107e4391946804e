package crash

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestBadRequestsChangeNothing(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ThickLoop.NewPool(t, gib).With("growth-reserve=0"))
		v := withData(t, d, rig.XFS)
		for _, c := range []struct {
			required, limit int64
			code            codes.Code
		}{
			{-1, 0, codes.InvalidArgument}, {gib, -1, codes.InvalidArgument}, {math.MinInt64, 0, codes.InvalidArgument},
			{gib, 400 * mib, codes.InvalidArgument}, {math.MaxInt64, 0, codes.OutOfRange}, {math.MaxInt64, math.MaxInt64, codes.OutOfRange},
			{400*mib + 1, 400*mib + 2, codes.OutOfRange},
		} {
			capacity, create := &csi.CapacityRange{RequiredBytes: c.required, LimitBytes: c.limit}, d.Plan(rig.XFS, 0).CreateRequest()
			create.CapacityRange = capacity
			_, createErr := d.CreateVolume(t.Context(), create)
			_, expandErr := d.ControllerExpandVolume(t.Context(), &csi.ControllerExpandVolumeRequest{VolumeId: v.ID, CapacityRange: capacity})
			_, nodeErr := d.NodeExpandVolume(t.Context(), &csi.NodeExpandVolumeRequest{VolumeId: v.ID, VolumePath: v.Target, CapacityRange: capacity})
			for _, err := range []error{createErr, expandErr, nodeErr} {
				rig.RequireCode(t, err, c.code)
			}
		}

		odd := d.Plan(rig.Block, mib)
		odd.Name = strings.Repeat("n", 129)
		rig.RequireCode(t, odd.Create(), codes.InvalidArgument, "128 bytes")
		odd.Name, odd.Parameters = "a", map[string]string{}
		for i := range 50000 {
			odd.Parameters[fmt.Sprint("csi.storage.k8s.io/", i)] = "x"
		}
		rig.RequireCode(t, odd.Create(), codes.InvalidArgument, "4096 bytes")

		for _, id := range []string{" " + v.ID, v.ID + "\n", v.ID + "/../..", strings.ToUpper(v.ID), "\x00", strings.Repeat(v.ID, 1000)} {
			odd.ID = id
			require.NoError(t, odd.Delete())
			rig.RequireCode(t, odd.Stage(), codes.NotFound)
		}
		for _, path := range []string{"", "relative", "/a\x00b", "/" + strings.Repeat("p", 5000)} {
			rig.RequireCode(t, v.PublishAt(path, false), codes.InvalidArgument, "target_path")
			rig.RequireCode(t, v.UnpublishAt(path), codes.InvalidArgument, "target_path")
		}
		rig.RequireCode(t, v.PublishAt(v.Staging, false), codes.InvalidArgument)
		rig.RequireCode(t, v.UnpublishAt(v.Staging), codes.InvalidArgument)
		for _, path := range []string{d.Dir + "/ a\tb\nc\\040,d=$(e) ", d.Dir + "/-o/./x//"} {
			require.NoError(t, v.PublishAt(path, true))
			rig.RequireRecords(t, path+"/data", 16)
			require.NoError(t, v.UnpublishAt(path))
		}

		requireWhole(t, v)
		require.Equal(t, smallest[rig.XFS], rig.Length(t, v.Path()))
		d.RequireNothingHeld()
		requireAccountsAddUp(t, d, gib, v)
	})
}

func TestReleasedBinaryHasNoFaultHook(t *testing.T) {
	lab.Run(t, "binaries", 0, func(t *testing.T) {
		rig.Run(t, "grep", "-q", "HEADROOM_FAULT", faultyDriver.Path())
		_, err := lab.Command(t.Context(), "grep", "-q", "HEADROOM_FAULT", lab.Driver.Path())
		require.ErrorContains(t, err, "exit status 1")
	})
}
