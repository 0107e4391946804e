package monitor

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// A need is repeated often while an answer may be on its way, and seldom once it is plain that none is.
const (
	repeatSoon, repeatLater = 300 * time.Millisecond, 5 * time.Second
	hopeFor                 = 10 * time.Second
)

var start = time.Now()

func sinceStart(moment time.Time) int64 { return int64(moment.Sub(start)) }

// watched is one volume that the node has an order for.
type watched struct {
	id    volume.ID
	order atomic.Pointer[router.Order]
	// due is when to look next, in sinceStart's terms. changed and retell ask for a look at once.
	due             atomic.Int64
	changed, retell atomic.Bool
	last            atomic.Pointer[volume.Examination]

	// asked says that a controller wants its health, even if that is good.
	asked atomic.Bool
	// recording says that the claim is being written to the record, or that this failed a moment ago.
	recording atomic.Bool

	// looking guards the rest.
	looking         sync.Mutex
	nextExamination time.Time
	health          router.Health
	usage           fs.Usage
	sampled         time.Time
	pace            autogrow.Pace
	need            router.Need
	needSince, told time.Time
}

func (w *watched) look(m *Monitor, pauses pauses) {
	now, thresholds := time.Now(), w.order.Load().Grow
	if changed := w.changed.Swap(false); changed || now.After(w.nextExamination) {
		w.examine(m)
		// After a change, a random share of the period spreads the volumes evenly over it.
		if w.nextExamination = now.Add(pauses.examination); changed {
			w.nextExamination = now.Add(rand.N(pauses.examination))
		}
	}
	next := w.nextExamination
	if last := w.last.Load(); last.Mounted != nil && thresholds != (router.Thresholds{}) {
		if soon := now.Add(w.sample(m, last, thresholds, pauses.idle) - autogrow.SampleEvery/2); soon.Before(next) {
			next = soon
		}
	} else {
		w.sampled, w.pace = time.Time{}, autogrow.Pace{}
		w.ask(m, router.Need{})
	}
	w.due.Store(sinceStart(next))
}

func (w *watched) examine(m *Monitor) *volume.Examination {
	examination := m.Examine(w.id)
	// Growth moves the figures too, and that is no writing.
	if before := w.last.Swap(&examination); before != nil && before.Size != examination.Size {
		w.sampled = time.Time{}
	}
	isNews := !sameReasons(w.health.Findings, examination.Findings)
	if isNews {
		w.health = router.Health{Findings: examination.Findings, Since: time.Now()}
	}
	retell := w.retell.Swap(false)
	asked := w.asked.Swap(false)
	if health := w.health; isNews || asked || retell && len(health.Findings) > 0 {
		m.tell(router.Report{ID: w.id.String(), Health: &health})
	}
	if retell {
		w.told = time.Time{}
	}
	return &examination
}

// sample costs one statfs unless the volume needs to grow. It returns the time until the next.
func (w *watched) sample(m *Monitor, last *volume.Examination, thresholds router.Thresholds, idlePause time.Duration) time.Duration {
	usage, err := fs.MeasurePath(last.Staging)
	if err != nil {
		return examineEvery
	}
	now := time.Now()
	if !w.sampled.IsZero() {
		w.pace = w.pace.After(w.usage, usage, now.Sub(w.sampled))
	}
	if usage != w.usage || w.pace.Bytes+w.pace.Inodes >= 1 {
		idlePause = 0
	}
	w.usage, w.sampled = usage, now
	if want, _ := autogrow.Decide(thresholds, last.Size, usage, w.pace); want == 0 {
		w.ask(m, router.Need{})
		return max(autogrow.NextSample(thresholds, usage, w.pace), idlePause)
	}
	repeat := repeatSoon
	if now.Sub(w.needSince) > hopeFor {
		repeat = repeatLater
	}
	if last.Size != w.need.Size || now.Sub(w.told) >= repeat {
		w.confirm(m, thresholds)
	}
	return repeat / 3
}

// confirm decides again from one careful look: at the right filesystem, with no growth running or unfinished.
func (w *watched) confirm(m *Monitor, thresholds router.Thresholds) {
	e := w.examine(m)
	if e.Mounted == nil || e.Changing || !e.Mounted.Fills(e.Size) {
		return
	}
	need := router.Need{Size: e.Size, Most: e.Size}
	if need.Want, need.Why = autogrow.Decide(thresholds, e.Size, e.Mounted.Usage, w.pace); need.Want == 0 {
		return
	}
	if p, err := m.Pools().Named(e.Pool); err == nil {
		room, _ := p.Room(pool.ForGrowth)
		need.Most = min(e.Size+room, e.Mounted.MaxBytes)
	}
	w.ask(m, need)
}

// ask sends a need, or with an empty one withdraws the last.
func (w *watched) ask(m *Monitor, need router.Need) {
	if need.Want == 0 && w.need.Want == 0 {
		return
	}
	if w.told = time.Now(); need.Size != w.need.Size {
		w.needSince = w.told
	}
	w.need = need
	m.tell(router.Report{ID: w.id.String(), Need: &need})
}
