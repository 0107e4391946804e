package monitor

import (
	"fmt"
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
	// retell says that a controller has connected since.
	retell atomic.Bool
}

// nodeFindings says why the node cannot serve some new volumes.
func (m *Monitor) nodeFindings() []volume.Finding {
	findings := m.MissingFilesystems()
	for _, p := range m.poolStatuses() {
		switch {
		case p.Error != "":
			findings = append(findings, volume.Finding{Reason: volume.PoolUnavailable, Message: p.Error})
		case p.Closed != "":
			findings = append(findings, volume.Finding{Reason: volume.PoolClosed, Message: fmt.Sprintf("pool %q takes no new volumes: %s", p.Name, p.Closed)})
		}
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
	if health := m.own.Health; isNews || retell && len(findings) > 0 {
		m.tell(router.Report{Health: &health})
	}
}

func sameReasons(a, b []volume.Finding) bool {
	return slices.EqualFunc(a, b, func(a, b volume.Finding) bool { return a.Reason == b.Reason })
}
