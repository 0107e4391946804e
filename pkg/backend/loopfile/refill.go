package loopfile

import (
	"context"
	"log/slog"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/backend"
)

// Before Linux 5.19, a loop device cannot refuse discards, so fstrim makes holes in a thick image.
const refillEvery = time.Second

// setRefilling starts or stops taking such holes back. The caller holds p.probing.
func (p *Pool) setRefilling(ctx context.Context, wanted bool) {
	if p.stopRefilling != nil {
		p.stopRefilling()
		p.stopRefilling = nil
	}
	if !wanted {
		return
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	p.stopRefilling = func() { cancel(); running.Wait() }
	running.Go(func() {
		failing := map[backend.Key]bool{}
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			for _, key := range p.accounts.keys() {
				err := p.refill(key)
				if err != nil && !failing[key] {
					slog.WarnContext(ctx, "a thick volume is not fully allocated", "key", key, "error", err)
					failing[key] = true
				} else if err == nil {
					delete(failing, key)
				}
			}
		}, refillEvery)
	})
}

func (p *Pool) refill(key backend.Key) error {
	// What cannot be looked at is a draft, has just been deleted, or is reported by the next call.
	info, statErr := p.root.Stat(imagePath(key))
	known, ok := p.known(key)
	if statErr == nil && ok && known.Role == "" && allocated(info) < info.Size() {
		image, err := p.openImage(key, os.O_RDWR)
		if err != nil {
			return err
		}
		defer image.Close()
		defer p.account(key)
		return p.fillHoles(image, info.Size())
	}
	return nil
}
