// Package metrics holds the driver's Prometheus instruments. docs/monitoring.md lists them.
package metrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

var seconds = prometheus.ExponentialBuckets(0.001, 4, 9)

// The instruments. Each appears once it has a value.
var (
	Calls = promauto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "headroom_call_duration_seconds", Help: "CSI calls, by method and gRPC code.", Buckets: seconds,
	}, []string{"method", "code"})
	Growths = promauto.NewHistogramVec(prometheus.HistogramOpts{
		Name: "headroom_growth_duration_seconds", Help: "Growths of a volume on its node.", Buckets: seconds,
	}, []string{"pool"})
	AutoGrowths = promauto.NewCounterVec(prometheus.CounterOpts{
		Name: "headroom_autogrow_raises_total", Help: "Claims that this controller raised.",
	}, nil)
	AutoGrowBlocked = promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "headroom_autogrow_blocked", Help: "1 while a claim needs to grow and cannot.",
	}, []string{"claim_namespace", "claim", "reason"})
	NodeConnected = promauto.NewGaugeVec(prometheus.GaugeOpts{
		Name: "headroom_node_connected", Help: "Whether a node that runs the driver, or has claims, is connected to this controller.",
	}, []string{"node"})
)
