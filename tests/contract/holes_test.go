package contract

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

// A write to a shared block reserves room for its neighbours' copies, which on older kernels hides them from SEEK_DATA.
func TestDataBesideACopiedBlockIsNoHole(t *testing.T) {
	// The extents before them are more than one request returns.
	const earlier, cell, first, neighbour, length = 1500, 64 * size.KiB, 200 * size.MiB, 200*size.MiB + 80*size.KiB, 256 * size.MiB
	// Only the guest has such a kernel for certain.
	lab.Run(t, "xfs", lab.Disposable, func(t *testing.T) {
		dir := rig.HostFilesystem(t, rig.XFS, size.GiB)
		source, clone := rig.Must(os.Create(dir+"/source"))(t), rig.Must(os.Create(dir+"/clone"))(t)
		defer source.Close()
		defer clone.Close()
		require.NoError(t, unix.Fallocate(int(source.Fd()), 0, 0, length))
		offsets := []int64{first, neighbour}
		for i := range int64(earlier) {
			offsets = append(offsets, 2*i*cell)
		}
		for _, offset := range offsets {
			rig.Must(source.WriteAt(records.Record(0), offset))(t)
		}
		require.NoError(t, unix.IoctlFileClone(int(clone.Fd()), int(source.Fd())))
		image := blocks.NewImage(clone, length)
		require.NoError(t, blocks.WithBuffer(func(aligned []byte) error {
			_, err := clone.WriteAt(aligned[:records.Size], first)
			return err
		}))
		require.NoError(t, image.MarkHoles())
		require.Equal(t, (earlier+2)*cell, image.DataBytes())
	})
}
