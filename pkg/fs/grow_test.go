package fs

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// partial is a filesystem whose growth reports success and adds only some blocks.
type partial struct {
	Type
	blocks *int64
	adds   int64
}

func (p partial) live(*os.File, sys.Device) (Geometry, error) {
	return Geometry{BlockSize: 4096, GroupBlocks: 32768, Blocks: *p.blocks, MaxBytes: size.Max}, nil
}

func (p partial) resize(*os.File, Geometry, int64) error {
	*p.blocks += p.adds
	return nil
}

func TestGrowthIsBelievedOnlyWhenReadBack(t *testing.T) {
	root, err := os.Open(t.TempDir())
	require.NoError(t, err)
	defer root.Close()
	for adds, whole := range map[int64]bool{0: false, 32768: false, 65536: true} {
		err := growTo(partial{XFS, new(int64(32768)), adds}, root, sys.Device{}, 384*size.MiB)
		require.Equal(t, whole, err == nil, "%d blocks added: %v", adds, err)
	}
}
