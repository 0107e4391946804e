package fs

import (
	"os"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// Freeze makes a filesystem whole on its device and holds its writers, even after this
// process has died. It fails with EBUSY if the filesystem is frozen already.
func Freeze(root *os.File) error { return sys.Ioctl(root, 0xc0045877, new(int32)) } // FIFREEZE

// Thaw ends a freeze. It fails with EINVAL if there is none.
func Thaw(root *os.File) error { return sys.Ioctl(root, 0xc0045878, new(int32)) } // FITHAW
