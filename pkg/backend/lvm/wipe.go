package lvm

import (
	"context"
	"log/slog"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const (
	// wipeChunk bounds how long stopping takes, and how much I/O waits ahead of other volumes'.
	wipeChunk = 64 * size.MiB
	wipeRetry = 10 * time.Second
)

// wiper zeroes deleted thick volumes and only then frees them. Their names are its queue.
type wiper struct {
	ended  chan struct{}
	cancel context.CancelFunc
}

func startWiper(ctx context.Context, p *Pool) *wiper {
	ctx, cancel := context.WithCancel(ctx)
	w := &wiper{ended: make(chan struct{}), cancel: cancel}
	go func() {
		defer close(w.ended)
		for ctx.Err() == nil {
			p.wipeDeleted(ctx)
			select {
			case <-ctx.Done():
			case <-p.deleted:
			case <-time.After(wipeRetry):
			}
		}
	}()
	return w
}

func (p *Pool) wakeWiper() {
	select {
	case p.deleted <- struct{}{}:
	default:
	}
}

func (w *wiper) stop() {
	w.cancel()
	<-w.ended
}

func (p *Pool) wipeDeleted(ctx context.Context) {
	for _, volume := range p.startingWith(deletedPrefix) {
		if _, ok := keyAfter(deletedPrefix, volume.Name); !ok || ctx.Err() != nil {
			continue
		}
		start := time.Now()
		if err := p.wipe(ctx, volume); err == nil {
			slog.Info("wiped a deleted volume", "name", p.fullName(volume.Name), "bytes", volume.Size, "duration", time.Since(start))
		} else if ctx.Err() == nil {
			slog.Warn("cannot wipe a deleted volume yet", "name", p.fullName(volume.Name), "error", err)
		}
	}
}

func (p *Pool) wipe(ctx context.Context, volume logicalVolume) error {
	device, err := p.activate(ctx, volume)
	if err != nil {
		return err
	}
	// Zeroing an origin would overflow its snapshot.
	if err := p.refuseDependents(ctx, volume); err != nil {
		return err
	}
	// The device knows of an extension by hand that the inventory may not.
	length, err := device.Size()
	if err != nil {
		return err
	}
	if err := zero(ctx, device, span{0, length}); err != nil {
		return err
	}
	return p.remove(ctx, volume.Name)
}

type span struct{ start, length int64 }

func zero(ctx context.Context, device sys.Device, spans ...span) error {
	return withWritable(device, func(file *os.File) error {
		return sys.Step("zero device", func() error {
			for _, s := range spans {
				for done := int64(0); done < s.length; done += wipeChunk {
					if err := ctx.Err(); err != nil {
						return err
					}
					if err := sys.Ioctl(file, unix.BLKZEROOUT, &[2]int64{s.start + done, min(wipeChunk, s.length-done)}); err != nil {
						return err
					}
				}
			}
			return nil
		})
	})
}

// withWritable lets use write to a device that nothing has mounted, and then flushes it.
func withWritable(device sys.Device, use func(*os.File) error) error {
	var file *os.File
	err := sys.WhileBusy(func() (err error) {
		file, err = os.OpenFile(device.Path, os.O_WRONLY|unix.O_EXCL, 0)
		return err
	})
	if err != nil {
		return err
	}
	defer file.Close()
	if err := use(file); err != nil {
		return err
	}
	return sys.Step("sync device", file.Sync)
}
