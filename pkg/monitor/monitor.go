// Package monitor watches a node's volumes for the controllers: how full each is, and whether it is well.
package monitor

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

const (
	// Each volume is examined every examineEvery, or more seldom if that would exceed examinationsPerSecond.
	examineEvery          = 5 * time.Second
	examinationsPerSecond = 5
	// Idle volumes share this many samples a second, which bounds what a crowded node spends on them.
	idleSamplesPerSecond = 600
	// reportBacklog is how far a controller may fall behind before its stream is ended, and starts afresh.
	reportBacklog = 4096
)

// Monitor implements router.NodeService.
type Monitor struct {
	*volume.Manager

	own nodeHealth
	// recording lets one record change at a time.
	recording sync.Mutex

	mu        sync.Mutex
	watched   map[backend.Key]*watched
	listeners map[chan router.Report]context.CancelCauseFunc
}

// New returns a monitor that has no orders yet.
func New(volumes *volume.Manager) *Monitor {
	m := &Monitor{Manager: volumes, watched: map[backend.Key]*watched{}, listeners: map[chan router.Report]context.CancelCauseFunc{}}
	m.own.Since = time.Now()
	volumes.OnChange(func(key backend.Key) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if w := m.watched[key]; w != nil {
			w.changed.Store(true)
		}
	})
	return m
}

// Run looks at the volumes until ctx ends.
func (m *Monitor) Run(ctx context.Context) {
	go wait.UntilWithContext(ctx, func(context.Context) { m.examineNode() }, examineEvery)
	ticks := time.NewTicker(autogrow.SampleEvery)
	defer ticks.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks.C:
			// If a volume hangs one round, the next goes on without it.
			go m.round(ctx, time.Now())
		}
	}
}

// pauses are the least times between two examinations of a volume, and between two samples of an idle one.
type pauses struct{ examination, idle time.Duration }

func (m *Monitor) round(ctx context.Context, now time.Time) {
	var due []*watched
	m.mu.Lock()
	crowd := time.Duration(len(m.watched)) * time.Second
	pauses := pauses{examination: max(examineEvery, crowd/examinationsPerSecond), idle: crowd / idleSamplesPerSecond}
	for _, w := range m.watched {
		if w.changed.Load() || w.due.Load() <= sinceStart(now) {
			due = append(due, w)
		}
	}
	m.mu.Unlock()
	for _, w := range due {
		if w.looking.TryLock() {
			w.look(m, pauses)
			w.looking.Unlock()
			m.recordClaim(ctx, w)
		}
	}
}

// Watch implements router.NodeService.
func (m *Monitor) Watch(ctx context.Context, receive func() (router.Orders, error), send func(router.Report) error) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	reports := make(chan router.Report, reportBacklog)
	m.mu.Lock()
	m.listeners[reports] = end
	m.mu.Unlock()
	m.own.retell.Store(true)
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.listeners, reports)
	}()
	go func() {
		for ctx.Err() == nil {
			if orders, err := receive(); err != nil {
				end(err)
			} else {
				m.obey(orders)
			}
		}
	}()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case report := <-reports:
			if err := send(report); err != nil {
				return err
			}
		}
	}
}

// obey takes orders from any replica. They watch the same claims, so their last words agree.
func (m *Monitor) obey(orders router.Orders) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if slices.Contains(orders.Unwell, "") {
		m.own.asked.Store(true)
	}
	before := m.watched
	if orders.Complete {
		m.watched = map[backend.Key]*watched{}
	}
	for _, order := range orders.List {
		id, err := volume.ParseID(order.ID)
		if err != nil || order.Claim == "" {
			delete(m.watched, id.Key)
			continue
		}
		w := before[id.Key]
		if w == nil || w.id != id {
			w = &watched{id: id, health: router.Health{Since: time.Now()}}
		}
		m.watched[id.Key] = w
		w.order.Store(&order)
		// The replica that sent this may have heard nothing of the volume yet.
		w.retell.Store(true)
		if slices.Contains(orders.Unwell, order.ID) {
			w.asked.Store(true)
		}
		w.changed.Store(true)
	}
}

func (m *Monitor) tell(report router.Report) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for reports, end := range m.listeners {
		select {
		case reports <- report:
		default:
			end(errors.New("the controller does not take its reports"))
		}
	}
}
