package lab

import (
	"fmt"
	"os"
	"runtime"
	"slices"
)

// Script lets a command use the helpers that were written for tests.
type Script struct {
	failed   bool
	cleanups []func()
}

// RunScript runs body and then its cleanups, and returns an exit code.
func RunScript(body func(*Script)) int {
	s := &Script{}
	// FailNow ends only the goroutine that it is called in.
	attempt := func(part func()) {
		done := make(chan struct{})
		go func() {
			defer close(done)
			part()
		}()
		<-done
	}
	attempt(func() { body(s) })
	for _, cleanup := range slices.Backward(s.cleanups) {
		attempt(cleanup)
	}
	if s.failed {
		return 1
	}
	return 0
}

// Errorf prints a failure.
func (s *Script) Errorf(format string, args ...any) {
	s.failed = true
	s.Logf(format, args...)
}

// Logf prints a line.
func (*Script) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

// FailNow ends the script.
func (s *Script) FailNow() {
	s.failed = true
	runtime.Goexit()
}

// Failed reports whether anything has failed.
func (s *Script) Failed() bool { return s.failed }

// Cleanup adds something to do at the end.
func (s *Script) Cleanup(cleanup func()) { s.cleanups = append(s.cleanups, cleanup) }

// Helper does nothing.
func (*Script) Helper() {}
