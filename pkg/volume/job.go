package volume

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// Copy describes a snapshot, a clone or a restore that is under way.
type Copy struct {
	Name     string `json:"name"`
	Claim    string `json:"claim,omitempty"`
	Source   string `json:"source"`
	Snapshot bool   `json:"snapshot,omitempty"`
	// Done and Total are bytes. Total is 0 until the source has been mapped.
	Done  int64 `json:"done"`
	Total int64 `json:"total"`
}

// Percent returns how far the copy has come.
func (c Copy) Percent() int64 { return c.Done / max(c.Total/100, 1) }

// job is a copy that outlives the call that began it. It has the lock of the volume or snapshot that it makes.
type job struct {
	about       Copy
	done, total atomic.Int64
	cancel      context.CancelCauseFunc
	// fixed is closed by fix, when a snapshot's point in time will survive a crash.
	fixed, ended chan struct{}
	fix          func()
	// made is set before fixed or ended is closed, and err before ended is.
	made Info
	err  error
}

// jobs holds the running jobs.
type jobs struct {
	lifetime context.Context //nolint:containedctx // It ends the jobs with the process.
	mu       sync.Mutex
	byKey    map[backend.Key]*job
}

var (
	errDeleted  = errs.Busy.Errorf("it was deleted while it was being copied")
	errStopping = errs.Unavailable.Errorf("the driver is stopping: the copy starts again at the next call")
)

// join returns the job that is making key, and starts one if there is none.
func (m *Manager) join(key backend.Key, about Copy, work func(context.Context, *job) error) (_ *job, started bool, _ error) {
	m.jobs.mu.Lock()
	defer m.jobs.mu.Unlock()
	if running := m.jobs.byKey[key]; running != nil {
		return running, false, checkSource(running.about.Source, about.Source)
	}
	unlock, err := m.lock(key)
	if err != nil {
		return nil, false, err
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(m.jobs.lifetime))
	stopWatching := context.AfterFunc(m.jobs.lifetime, func() { cancel(errStopping) })
	j := &job{about: about, cancel: cancel, fixed: make(chan struct{}), ended: make(chan struct{})}
	j.fix = sync.OnceFunc(func() { close(j.fixed) })
	m.jobs.byKey[key] = j
	go func() {
		if j.err = work(ctx, j); j.err != nil {
			j.err = cmp.Or(context.Cause(ctx), j.err)
			slog.Warn("a copy failed", "name", about.Name, "source", about.Source, "error", j.err)
		}
		stopWatching()
		cancel(nil)
		m.jobs.mu.Lock()
		defer m.jobs.mu.Unlock()
		delete(m.jobs.byKey, key)
		unlock()
		close(j.ended)
	}()
	return j, true, nil
}

// await waits for the job to end or to reach a milestone. It answers before ctx ends, so that the caller hears how far it is.
func (j *job) await(ctx context.Context, milestone <-chan struct{}) error {
	ctx, cancel := inTimeToAnswer(ctx)
	defer cancel()
	select {
	case <-j.ended:
		select {
		case <-milestone:
			return nil
		default:
			return j.err
		}
	case <-milestone:
		return nil
	case <-ctx.Done():
	}
	return errs.Busy.Errorf("it is %d%% copied, and that goes on: ask again", j.progress().Percent())
}

// inTimeToAnswer ends a little before ctx does.
func inTimeToAnswer(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)*19/20)
	}
	return context.WithCancel(ctx)
}

func (m *Manager) jobFor(key backend.Key) *job {
	m.jobs.mu.Lock()
	defer m.jobs.mu.Unlock()
	return m.jobs.byKey[key]
}

// stop ends the job that is making key, if there is one.
func (m *Manager) stop(ctx context.Context, key backend.Key) error {
	j := m.jobFor(key)
	if j == nil {
		return nil
	}
	j.cancel(errDeleted)
	select {
	case <-j.ended:
		return nil
	case <-ctx.Done():
		return errors.Join(errs.Busy.Errorf("its copy has yet to stop"), ctx.Err())
	}
}

func (m *Manager) running() (all []*job) {
	m.jobs.mu.Lock()
	defer m.jobs.mu.Unlock()
	for _, j := range m.jobs.byKey {
		all = append(all, j)
	}
	return all
}

// StopCopies ends every copy, and waits until each has let go of its source.
func (m *Manager) StopCopies() {
	for _, j := range m.running() {
		j.cancel(errStopping)
		<-j.ended
	}
}

// Copies describes the copies that are under way.
func (m *Manager) Copies() (copies []Copy) {
	for _, j := range m.running() {
		copies = append(copies, j.progress())
	}
	slices.SortFunc(copies, func(a, b Copy) int { return cmp.Compare(a.Name, b.Name) })
	return copies
}

func (j *job) progress() Copy {
	progress := j.about
	progress.Done, progress.Total = j.done.Load(), j.total.Load()
	return progress
}
