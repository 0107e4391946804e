package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

var errFailed = errs.Precondition.Errorf("its filesystem has shut down or turned read-only after an error")

// checkRoot fails with errFailed if a filesystem cannot do what it was mounted for. It takes the results of opening the root.
func (v *volume) checkRoot(root *os.File, err error, device sys.Device, options fs.Options) error {
	var state fs.State
	if root != nil {
		defer root.Close()
		state, err = fs.Examine(v.filesystem, root, device)
	}
	if errors.Is(err, unix.EIO) || state.Usage.ReadOnly && !options.ReadOnly() {
		return errFailed
	}
	return err
}

// checkWorking keeps a new pod from a staged filesystem that has failed.
func (v *volume) checkWorking(use *use) error {
	root, err := v.stagedRoot(use)
	if err := v.checkRoot(root, err, use.device, use.staging.Options); err != nil {
		return fmt.Errorf("%w: stop the pods that use it, and it is mounted afresh", err)
	}
	return nil
}

func (v *volume) hasFailed(use *use) bool {
	return !v.IsBlock() && use.staging != nil && errors.Is(v.checkWorking(use), errFailed)
}

// unmountIfFailed undoes a staging that has failed and that no pod uses.
func (v *volume) unmountIfFailed(use *use, point string) error {
	if use.staging == nil || use.staging.Path != point || len(use.targets) > 0 || !v.hasFailed(use) {
		return nil
	}
	slog.Warn("the filesystem has failed, and is mounted afresh", "volume", v.ID.String())
	use.staging.Remounted = true
	if err := use.save(); err != nil {
		return err
	}
	if err := thawAndUnmount(point); err != nil {
		return err
	}
	use.noted.Staging, use.staging = use.staging, nil
	return nil
}

// remountIfFailed is for publishing. When one pod follows another at once, kubelet stages nothing between them.
func (v *volume) remountIfFailed(ctx context.Context, use *use, point string) error {
	if err := v.unmountIfFailed(use, point); err != nil {
		return err
	}
	last := use.noted.Staging
	if use.staging != nil || last == nil || last.Path != point {
		return nil
	}
	occupant, _, err := use.at(point)
	if occupant == staleNode || occupant == nothing && last.Remounted && err == nil {
		last.Remounted = true
		if err := use.book.write(use.id, use.noted); err != nil {
			return err
		}
		return v.stageAt(ctx, use, *last)
	}
	return err
}

// lastStaging returns the note of the latest staging, which may have ended.
func (u *use) lastStaging() *mountNote { return cmp.Or(u.noted.Staging, u.noted.Lingering) }

// checkCanJoin is for a new staging. While any mount namespace keeps the filesystem,
// the kernel gives a new mount that same one, with its options and its state.
func (v *volume) checkCanJoin(use *use, options fs.Options) error {
	if v.IsBlock() {
		return nil
	}
	var objection error
	err := sys.WhileBusy(func() error {
		if !use.device.Claimed() {
			return nil
		}
		if objection = v.objectionToJoining(use, options); objection != nil {
			return unix.EBUSY
		}
		return nil
	})
	if err == nil {
		return nil
	}
	number := use.device.Number
	return errs.Precondition.Errorf("%s is still mounted elsewhere, and %v: end the process that `grep -l ' %d:%d ' /proc/*/mountinfo` finds on the node",
		use.device.Path, objection, unix.Major(number), unix.Minor(number))
}

func (v *volume) objectionToJoining(use *use, options fs.Options) error {
	var before fs.Options
	if last := use.lastStaging(); last != nil {
		before = last.Options
	}
	if !options.CanShare(before) {
		return errors.New("a new mount would keep the options of that one")
	}
	mount, err := fs.Open(v.filesystem, use.device, options, nil)
	if err != nil {
		return err
	}
	defer mount.Close()
	root, err := mount.Root()
	return v.checkRoot(root, err, use.device, options)
}
