// Package sys is the edge to the operating system: commands, locks, files and block devices.
package sys

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

// Step makes one change to the machine's state and names it in any error.
// Every such change goes through here, so the crash tests can interrupt each.
func Step(name string, change func() error) error {
	err := injectFault(name)
	if err == nil {
		err = change()
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// WhileBusy repeats try for about two seconds while it fails with EBUSY. That
// outlasts udev's probes and other passing opens, but not a real user.
func WhileBusy(try func() error) error {
	var err error
	backoff := wait.Backoff{Duration: time.Millisecond, Factor: 1.5, Jitter: 0.1, Steps: 18}
	_ = wait.ExponentialBackoffWithContext(context.Background(), backoff, func(context.Context) (bool, error) {
		err = try()
		return !errors.Is(err, unix.EBUSY), nil
	})
	return err
}
