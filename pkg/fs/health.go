package fs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// State is what the kernel says of a mounted filesystem.
type State struct {
	Geometry
	Usage  Usage
	Frozen bool
}

// Examine returns the state of a mounted filesystem. root is its open root directory.
func Examine(t Type, root *os.File, device sys.Device) (state State, err error) {
	// An ext4 that has shut down still answers most questions, but not this one.
	if _, err := unix.Fgetxattr(int(root.Fd()), "trusted.absent", nil); errors.Is(err, unix.EIO) {
		return state, err
	}
	// In this order, the usage is never of a larger filesystem than the geometry says.
	if state.Usage, err = Measure(root); err != nil {
		return state, err
	}
	state.Geometry, err = t.live(root, device)
	state.Usage.ReadOnly = state.Usage.ReadOnly || state.hasOption(emergencyReadOnly)
	state.Frozen = state.quiet && !state.Usage.ReadOnly
	return state, err
}
