package volume

import (
	"fmt"
	"sync"
	"time"

	"github.com/headroom-csi/headroom/pkg/backend"
)

const firstRest, longestRest = 30 * time.Second, 10 * time.Minute

// failedFreezes keeps the sidecars' retries from freezing an application again and again, in vain.
type failedFreezes struct {
	mu    sync.Mutex
	byKey map[backend.Key]failedFreeze
}

type failedFreeze struct {
	cause error
	at    time.Time
	rest  time.Duration
}

// add lets one failure be tried again at once. Each further one in a row doubles the rest.
func (f *failedFreezes) add(key backend.Key, cause error) {
	f.mu.Lock()
	last, repeated := f.byKey[key]
	f.mu.Unlock()
	var rest time.Duration
	if repeated {
		rest = min(max(2*last.rest, firstRest), longestRest)
	}
	f.set(key, cause, rest)
}

func (f *failedFreezes) restLongest(key backend.Key, cause error) { f.set(key, cause, longestRest) }

func (f *failedFreezes) set(key backend.Key, cause error, rest time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.byKey == nil {
		f.byKey = map[backend.Key]failedFreeze{}
	}
	f.byKey[key] = failedFreeze{cause, time.Now(), rest}
}

func (f *failedFreezes) forget(key backend.Key) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.byKey, key)
}

// check repeats the last failure while the volume rests.
func (f *failedFreezes) check(key backend.Key) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	last := f.byKey[key]
	if left := last.rest - time.Since(last.at); last.cause != nil && left > 0 {
		return fmt.Errorf("%w (the volume is not frozen again for %s)", last.cause, left.Round(time.Second))
	}
	return nil
}

// failedCopies holds why each snapshot whose point in time is fixed has not become ready.
type failedCopies struct {
	mu    sync.Mutex
	byKey map[backend.Key]*failedCopy
}

type failedCopy struct {
	cause    error
	reported bool
}

func (f *failedCopies) add(key backend.Key, cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.byKey == nil {
		f.byKey = map[backend.Key]*failedCopy{}
	}
	f.byKey[key] = &failedCopy{cause: cause}
}

func (f *failedCopies) forget(key backend.Key) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.byKey, key)
}

func (f *failedCopies) last(key backend.Key) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if failed := f.byKey[key]; failed != nil {
		return failed.cause
	}
	return nil
}

// report returns each failure once.
func (f *failedCopies) report(key backend.Key) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	failed := f.byKey[key]
	if failed == nil || failed.reported {
		return nil
	}
	failed.reported = true
	return failed.cause
}
