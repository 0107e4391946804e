package loop

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// Borrow puts a loop device on backing while use runs. It also goes if this process dies.
func Borrow(backing *os.File, config Config, use func(sys.Device) error) error {
	identity, err := Identify(backing, config.Label)
	if err != nil {
		return err
	}
	device, held, err := configure(backing, config, unix.LO_FLAGS_AUTOCLEAR)
	if err != nil {
		return err
	}
	err = errors.Join(use(device), held.Close(), sys.WhileBusy(func() error {
		return whileAttached(device, identity, func(int, *unix.LoopInfo64) error { return unix.EBUSY })
	}))
	remove(device)
	return err
}
