package monitor

import (
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

const (
	// Events are deleted after an hour, so a lasting fault is reported again.
	remindEvery = 30 * time.Minute
	// rewordEvery bounds the events of a fault whose message keeps changing.
	rewordEvery = time.Minute
)

// nodeHealth is what was last reported of the node itself.
type nodeHealth struct {
	router.Health
	// retell says that a controller has connected since, and asked that it wants even good health.
	retell, asked atomic.Bool
}

// nodeFindings says why the node cannot serve some volumes.
func (m *Monitor) nodeFindings() []volume.Finding {
	findings, pools := m.MissingFilesystems(), m.poolStatuses()
	for _, p := range pools {
		switch {
		case p.Error != "":
			findings = append(findings, volume.Finding{Reason: volume.PoolUnavailable, Message: p.Error})
		case p.Closed != "":
			findings = append(findings, volume.Finding{Reason: volume.PoolClosed, Message: fmt.Sprintf("pool %q takes no new volumes: %s", p.Name, p.Closed)})
		}
	}
	return append(findings, m.droppedPools(pools)...)
}

// droppedPools finds pools that claims use and the node was not given. While a pool is unopened, it may be any of them.
func (m *Monitor) droppedPools(pools []router.PoolStatus) (findings []volume.Finding) {
	if slices.ContainsFunc(pools, func(p router.PoolStatus) bool { return p.ID == "" }) {
		return nil
	}
	claims := map[string]int{}
	m.mu.Lock()
	for _, w := range m.watched {
		claims[w.id.Pool]++
	}
	m.mu.Unlock()
	for _, p := range pools {
		delete(claims, p.ID)
	}
	for _, id := range slices.Sorted(maps.Keys(claims)) {
		findings = append(findings, volume.Finding{Reason: volume.PoolUnavailable, Message: fmt.Sprintf(
			"pool %s is not among this node's pools, and claims use it (%d): put it back in the chart's values, or see `kubectl headroom doctor`", id, claims[id])})
	}
	return findings
}

func (m *Monitor) examineNode() {
	findings, last, age := m.nodeFindings(), m.own.Findings, time.Since(m.own.Since)
	isNews := !sameReasons(findings, last) || !slices.Equal(findings, last) && age > rewordEvery || len(findings) > 0 && age > remindEvery
	if isNews {
		m.own.Health = router.Health{Findings: findings, Since: time.Now()}
	}
	retell := m.own.retell.Swap(false)
	asked := m.own.asked.Swap(false)
	if health := m.own.Health; isNews || asked || retell && len(findings) > 0 {
		m.tell(router.Report{Health: &health})
	}
}

func sameReasons(a, b []volume.Finding) bool {
	return slices.EqualFunc(a, b, func(a, b volume.Finding) bool { return a.Reason == b.Reason })
}
