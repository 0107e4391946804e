package loopfile

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestMain(m *testing.M) { lab.Main(m) }

func tryOpen(t *testing.T, config Config) (*Pool, error) {
	t.Helper()
	state := rig.Must(os.OpenRoot(t.TempDir()))(t)
	t.Cleanup(func() { _ = state.Close() })
	config.Overcommit, config.State = 1, state
	return Open(t.Context(), config)
}

func attachNew(t *testing.T, p *Pool, key backend.Key, sectorSize int64) sys.Device {
	t.Helper()
	plan := backend.Volume{Key: key, Size: 4 * size.MiB, SectorSize: sectorSize, Record: backend.Record{Format: 1, Content: backend.Block}}
	require.NoError(t, rig.Must(p.Allocate(t.Context(), plan))(t).Commit(t.Context()))
	return rig.Must(p.Attach(t.Context(), key))(t)
}

const oneKey, otherKey = "11111111111111111111111111111111", "22222222222222222222222222222222"

// failWrites makes the probe's direct writes fail, until the test ends or restore is called.
func failWrites(t *testing.T, err error) (restore func()) {
	original := writeSector
	writeSector = func(*os.Root, string, int) error { return err }
	restore = func() { writeSector = original }
	t.Cleanup(restore)
	return restore
}

// So does OpenZFS 2.3, while the loop driver takes it to do single sectors.
func TestFilesystemThatTakesDirectIOOnlyInPages(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		failWrites(t, unix.EINVAL)
		p := rig.Must(tryOpen(t, Config{Dir: rig.Dir(t)}))(t)
		defer func() { require.NoError(t, p.Close()) }()
		settings := func(device sys.Device) []string {
			return []string{rig.Must(device.Attribute("queue/logical_block_size"))(t), rig.Must(device.Attribute("loop/dio"))(t)}
		}
		require.Equal(t, []string{"4096", "1"}, settings(attachNew(t, p, oneKey, 0)))
		require.Equal(t, []string{"512", "0"}, settings(attachNew(t, p, otherKey, 512)), "a volume from elsewhere keeps its sectors")
	})
}

func TestProbeThatCouldNotFinishIsRepeated(t *testing.T) {
	lab.Run(t, "xfs", 0, func(t *testing.T) {
		thin := Config{Dir: rig.HostFilesystem(t, rig.XFS, size.GiB), Thin: true}
		restore := failWrites(t, unix.EIO)
		_, err := tryOpen(t, thin)
		require.ErrorIs(t, err, unix.EIO)
		restore()

		restore = failWrites(t, unix.ENOSPC)
		p := rig.Must(tryOpen(t, thin))(t)
		defer func() { require.NoError(t, p.Close()) }()
		require.Contains(t, rig.Must(p.Space())(t).Closed, "no space left")
		restore()
		require.NoError(t, p.Refresh(t.Context()))
		require.Empty(t, rig.Must(p.Space())(t).Closed)
		require.Equal(t, backend.Sharing, p.Capturing())
		require.EqualValues(t, 512, rig.Must(attachNew(t, p, oneKey, 0).IntAttribute("queue/logical_block_size"))(t))
	})
}

// A device with no limit takes discards, as a thick volume's does on a kernel that ignores the limit.
func TestHolesAreSeenAndTakenBack(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		p := rig.Must(tryOpen(t, Config{Dir: rig.Dir(t)}))(t)
		defer func() { require.NoError(t, p.Close()) }()
		p.setRefilling(t.Context(), false)
		require.NoError(t, loop.Detach(attachNew(t, p, oneKey, 0)))
		image := rig.Must(p.openImage(oneKey, os.O_RDWR))(t)
		defer image.Close()
		device := rig.Must(loop.Attach(image, loop.Config{Label: loop.VolumeLabel, SectorSize: 512}))(t)
		require.True(t, rig.Must(p.tryDevice(image, device))(t))
		p.setRefilling(t.Context(), true)
		rig.Eventually(t, "the image is whole", func() bool { return !rig.Must(hasHoles(image))(t) })
	})
}
