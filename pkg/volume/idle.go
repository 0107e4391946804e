package volume

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

var errWritten = errors.New("it was written to meanwhile")

// sendIfIdle sends a volume that is in use, and whose writer nothing can hold. It fails unless the kernel counted no write meanwhile.
func (v *volume) sendIfIdle(ctx context.Context, device sys.Device, to Receiver) error {
	before, err := device.Writes()
	if err != nil {
		return errs.Precondition.Errorf("the volume is in use and cannot be frozen, and %w, or %s", err, otherWays)
	}
	watched := unwritten{to, device, before.Sectors}
	err = sys.Step("copy while idle", func() error { return v.sendStored(ctx, v.Key, watched) })
	if err == nil {
		err = watched.prove()
	}
	if errors.Is(err, errWritten) {
		return errs.Precondition.Errorf("the volume cannot be frozen and is being written to, and pool %q has no instant snapshots, so a copy would be torn: %s", v.Pool, otherWays)
	}
	return err
}

// sendStopped sends a volume that no pod has. Its lock keeps out only the driver, so this fails if the kernel sees anyone else write.
func (v *volume) sendStopped(ctx context.Context, device sys.Device, to Receiver) error {
	if _, err := device.Writes(); err != nil {
		return v.sendStored(ctx, v.Key, to)
	}
	return v.sendIfIdle(ctx, device, to)
}

// unwritten gives up a copy at the first write to its source.
type unwritten struct {
	Receiver
	device  sys.Device
	sectors int64
}

func (u unwritten) check() (sys.Writes, error) {
	now, err := u.device.Writes()
	if err == nil && now.Sectors != u.sectors {
		return now, errWritten
	}
	return now, err
}

func (u unwritten) Take(piece blocks.Piece) error {
	if _, err := u.check(); err != nil {
		return err
	}
	return u.Receiver.Take(piece)
}

// prove waits for the requests in flight, since a write is counted only at its end, and a flush is none.
func (u unwritten) prove() error {
	err := sys.WhileBusy(func() error {
		now, err := u.check()
		if err == nil && now.InFlight > 0 {
			return unix.EBUSY
		}
		return err
	})
	if errors.Is(err, unix.EBUSY) {
		return errWritten
	}
	return err
}
