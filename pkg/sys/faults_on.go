//go:build faults

package sys

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

var faults sync.Mutex

// injectFault exists only in the crash tests' build. The file that HEADROOM_FAULT names
// holds "fail N" or "kill N". Each step counts N down, and at 0 the file becomes "fired STEP".
// With "hold STEP", that step fires and then waits until the file is removed.
// A step fails with EIO while the file FAULT.broken names it, and waits while FAULT.stalled does.
func injectFault(step string) error {
	path := os.Getenv("HEADROOM_FAULT")
	if names(path+".broken", step) {
		return unix.EIO
	}
	if names(path+".stalled", step) {
		slog.Info("stalled at " + step)
	}
	for names(path+".stalled", step) {
		time.Sleep(10 * time.Millisecond)
	}
	if order, _ := os.ReadFile(path); string(order) != "hold "+step {
		return countDown(path, step)
	}
	for err := os.WriteFile(path, []byte("fired "+step), 0o600); err == nil; _, err = os.Stat(path) {
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}

func names(path, step string) bool {
	text, _ := os.ReadFile(path)
	return string(text) == step
}

func countDown(path, step string) error {
	faults.Lock()
	defer faults.Unlock()
	order, _ := os.ReadFile(path)
	var (
		mode string
		left int
	)
	if _, err := fmt.Sscan(string(order), &mode, &left); err != nil || mode == "fired" {
		return nil
	}
	next := fmt.Sprint(mode, " ", left-1)
	if left == 0 {
		next = "fired " + step
	}
	if err := errors.Join(os.WriteFile(path+".next", []byte(next), 0o600), os.Rename(path+".next", path)); err != nil || left > 0 {
		return err
	}
	if mode == "kill" {
		_ = unix.Kill(os.Getpid(), unix.SIGKILL)
		select {}
	}
	return errors.New("injected fault")
}
