package fs

import (
	"os"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// State is what the kernel says of a mounted filesystem.
type State struct {
	Geometry
	Usage Usage
}

// Examine returns the state of a mounted filesystem. root is its open root directory.
func Examine(t Type, root *os.File, device sys.Device) (state State, err error) {
	// In this order, the usage is never of a larger filesystem than the geometry says.
	if state.Usage, err = Measure(root); err != nil {
		return state, err
	}
	state.Geometry, err = t.live(root, device)
	return state, err
}
