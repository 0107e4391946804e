package monitor

import (
	"maps"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

func poolGauge(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("headroom_pool_"+name, help, []string{"node", "pool"}, nil)
}

func volumeGauge(name, help string, more ...string) *prometheus.Desc {
	return prometheus.NewDesc("headroom_volume_"+name, help, append([]string{"node", "claim_namespace", "claim"}, more...), nil)
}

var (
	poolUp       = poolGauge("up", "Whether the pool is available.")
	poolAtRisk   = poolGauge("at_risk", "Whether writes to the pool's volumes may soon fail.")
	poolSize     = poolGauge("size_bytes", "What the pool can promise in all.")
	poolPromised = poolGauge("promised_bytes", "The sum of its volumes' sizes.")
	poolUsed     = poolGauge("used_bytes", "What its volumes take on the disk.")
	poolFree     = poolGauge("free_bytes", "What growth can still take.")

	volumeSize      = volumeGauge("size_bytes", "The size of the volume's device.")
	volumeUsed      = volumeGauge("used_bytes", "What a mounted filesystem has used.")
	volumeAvailable = volumeGauge("available_bytes", "What a mounted filesystem has left.")
	volumeUnhealthy = volumeGauge("unhealthy", "1 for each thing that is wrong with the volume.", "reason")
)

// Describe implements prometheus.Collector.
func (m *Monitor) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector. Volumes' figures are from their last examination, so a scrape touches none.
func (m *Monitor) Collect(out chan<- prometheus.Metric) {
	set := func(gauge *prometheus.Desc, value int64, labels ...string) {
		out <- prometheus.MustNewConstMetric(gauge, prometheus.GaugeValue, float64(value), append([]string{m.Node()}, labels...)...)
	}
	flag := map[bool]int64{true: 1}
	for _, p := range m.poolStatuses() {
		if set(poolUp, flag[p.Error == ""], p.Name); p.Error == "" {
			set(poolAtRisk, flag[p.Danger != ""], p.Name)
			set(poolSize, p.Size, p.Name)
			set(poolPromised, p.Promised, p.Name)
			set(poolUsed, p.Used, p.Name)
			set(poolFree, p.Free, p.Name)
		}
	}
	m.mu.Lock()
	all := slices.Collect(maps.Values(m.watched))
	m.mu.Unlock()
	for _, w := range all {
		e := w.last.Load()
		if e == nil {
			continue
		}
		namespace, claim, _ := strings.Cut(w.order.Load().Claim, "/")
		for _, finding := range e.Findings {
			set(volumeUnhealthy, 1, namespace, claim, string(finding.Reason))
		}
		if e.Size > 0 {
			set(volumeSize, e.Size, namespace, claim)
		}
		if e.Mounted != nil {
			set(volumeUsed, e.Mounted.Usage.Bytes.Used, namespace, claim)
			set(volumeAvailable, e.Mounted.Usage.Bytes.Available, namespace, claim)
		}
	}
}
