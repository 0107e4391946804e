package loopfile

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestMain(m *testing.M) { lab.Main(m) }

// A thin pool's device takes discards, as a thick one's does on a kernel that ignores the setting.
func TestProbeSeesAKernelThatMakesHoles(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		root, err := os.OpenRoot(rig.Dir(t))
		require.NoError(t, err)
		defer root.Close()
		require.NoError(t, root.Mkdir(volumesDir, 0o700))
		p := &Pool{root: root}
		require.NoError(t, p.withScratchDevice(checkStaysAllocated))
		p.config.Thin = true
		require.ErrorIs(t, p.withScratchDevice(func(file *os.File, device sys.Device) error {
			require.NoError(t, unix.Fallocate(int(file.Fd()), 0, 0, probeSize))
			return checkStaysAllocated(file, device)
		}), errNotThick)
	})
}
