package sys

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// Lock is an exclusive lock on a file or directory. It ends with the processes that hold it.
type Lock struct{ file *os.File }

// TakeLock locks path, creating a file there if nothing exists. It waits for
// another holder for at most patience, and then fails with errs.InUse.
func TakeLock(ctx context.Context, path string, patience time.Duration) (*Lock, error) {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		file, err = os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	}
	if err != nil {
		return nil, err
	}
	err = wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, patience, true, func(context.Context) (bool, error) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if errors.Is(err, unix.EWOULDBLOCK) {
			return false, nil
		}
		return true, err
	})
	if wait.Interrupted(err) {
		err = errs.InUse.Errorf("another process, or another pool of this one, holds the lock on %s", path)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Lock{file}, nil
}

// Own takes the lock that makes this process the only user of something.
func Own(ctx context.Context, path string) (*Lock, error) {
	// The short wait covers a predecessor that is still exiting.
	lock, err := TakeLock(ctx, path, 200*time.Millisecond)
	if errors.Is(err, errs.InUse) {
		return nil, fmt.Errorf("%w: stop it first", err)
	}
	return lock, err
}

// Close releases the lock.
func (l *Lock) Close() error { return l.file.Close() }
