package loop

import (
	"errors"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// VolumeLabel marks the device of a volume in a loop pool.
const VolumeLabel = "headroom-volume"

// Backing is what a loop device reads from: a file, or a block device when Inode is 0.
type Backing struct{ Device, Inode uint64 }

// Identity tells one attachment from every other. Paths cannot, as they differ between containers.
type Identity struct {
	Backing
	Label string
}

// known maps an Identity to its sys.Device, so that a look-up costs the same however many devices exist.
var known sync.Map

// Identify returns the identity that attaching backing under label has.
func Identify(backing *os.File, label string) (Identity, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(backing.Fd()), &stat); err != nil {
		return Identity{}, err
	}
	return newIdentity(stat.Dev, stat.Ino, stat.Rdev, label), nil
}

func newIdentity(device, inode, represents uint64, label string) Identity {
	if represents != 0 {
		return Identity{Backing{Device: represents}, label}
	}
	return Identity{Backing{device, inode}, label}
}

func identityFrom(status *unix.LoopInfo64) Identity {
	return newIdentity(status.Device, status.Inode, status.Rdevice, unix.ByteSliceToString(status.File_name[:]))
}

func identityOf(device sys.Device) (identity Identity, attached bool, err error) {
	err = withStatus(device, func(_ int, status *unix.LoopInfo64) error {
		identity, attached = identityFrom(status), true
		return nil
	})
	if isFree(err) {
		err = nil
	}
	return identity, attached, err
}

// Find returns the device with that identity, or no device. It knows the
// devices that this process attached and those that Scan saw.
func Find(identity Identity) (sys.Device, error) {
	value, _ := known.Load(identity)
	device, ok := value.(sys.Device)
	if !ok {
		return sys.Device{}, nil
	}
	present, attached, err := identityOf(device)
	if err != nil || !attached || present != identity {
		return sys.Device{}, err
	}
	return device, nil
}

// Scan returns every attached loop device of the machine.
func Scan() (map[Identity]sys.Device, error) {
	paths, err := filepath.Glob("/sys/block/loop*/loop")
	if err != nil {
		return nil, err
	}
	found := make(map[Identity]sys.Device, len(paths))
	for _, path := range paths {
		device, err := sys.DeviceNamed(filepath.Base(filepath.Dir(path)))
		if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENODEV) {
			continue
		}
		if err != nil {
			return nil, err
		}
		// A device on a dead filesystem cannot say what it is, and must not hide the others.
		if identity, attached, err := identityOf(device); err == nil && attached {
			found[identity] = device
			known.Store(identity, device)
		}
	}
	return found, nil
}
