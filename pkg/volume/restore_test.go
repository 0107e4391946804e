package volume

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/size"
)

func TestARequestRestoresItsOwnCopiesThroughAnyPools(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 2))
	granule := func() int64 { return size.MiB << random.IntN(8) }
	for range 2000 {
		request := Request{Filesystem: []fs.Type{nil, fs.Ext4, fs.XFS}[random.IntN(3)], Size: size.Range{Required: 1 + random.Int64N(1<<(20+random.IntN(20)))}}
		shape := Shape{Content: request.content(), Granule: granule()}
		var err error
		shape.Size, err = request.deviceSize(shape.Granule)
		require.NoError(t, err)
		for range 5 {
			next := granule()
			plan, err := planRestore(request, shape, next)
			require.NoError(t, err, "%+v from %+v", request, shape)
			require.GreaterOrEqual(t, plan.Size, shape.Size)
			require.Zero(t, plan.Size%next)
			shape.Size, shape.Granule = plan.Size, max(plan.Granule, next)
		}
		if request.Size.Required = shape.Least() - 1; request.Size.Required > 0 {
			_, err = planRestore(request, shape, granule())
			require.ErrorIs(t, err, errs.OutOfRange)
		}
	}
}
