package volume

import (
	"context"
	"errors"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const thawPoll = 250 * time.Millisecond

// fillUnlessFrozen grows a mounted filesystem, and closes root. A freeze can begin just after fs.Grow has
// looked for one. The kernel then keeps that call until the thaw, and this one returns without it.
func (v *volume) fillUnlessFrozen(root *os.File, device sys.Device) error {
	m := v.manager
	// A second growth could overtake the first, which would then shrink the filesystem.
	if _, running := m.resizing.LoadOrStore(v.Key, nil); running {
		_ = root.Close()
		return fs.ErrFrozen
	}
	ended := make(chan error, 1)
	go func() {
		err := fs.Grow(v.filesystem, root, device)
		_ = root.Close()
		m.resizing.Delete(v.Key)
		ended <- err
	}()
	for {
		select {
		case err := <-ended:
			return err
		case <-time.After(thawPoll):
			if state := m.Examine(v.ID).Mounted; state != nil && state.Frozen {
				return fs.ErrFrozen
			}
		}
	}
}

// growAfterThaw waits without the volume's lock. If the volume is unstaged meanwhile, its next stage grows it.
func (m *Manager) growAfterThaw(id ID) {
	if _, waiting := m.awaitingThaw.LoadOrStore(id.Key, nil); waiting {
		return
	}
	defer m.awaitingThaw.Delete(id.Key)
	_ = wait.PollUntilContextCancel(m.jobs.lifetime, thawPoll, false, func(ctx context.Context) (bool, error) {
		e := m.Examine(id)
		switch {
		case e.Mounted == nil || e.Mounted.Fills(e.Size):
			return true, nil
		case e.Mounted.Frozen:
			return false, nil
		}
		_, err := m.Grow(ctx, id, size.Range{}, DeviceAndFilesystem)
		return !errors.Is(err, errs.Busy), nil
	})
}
