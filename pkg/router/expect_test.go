package router

import (
	"crypto/tls"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
)

func TestTheMetricFollowsTheClustersNodes(t *testing.T) {
	const prefix = "expect-"
	exposed := func() map[string]float64 {
		families, err := prometheus.DefaultGatherer.Gather()
		require.NoError(t, err)
		values := map[string]float64{}
		for _, family := range families {
			if family.GetName() != "headroom_node_connected" {
				continue
			}
			for _, metric := range family.GetMetric() {
				if name, ours := strings.CutPrefix(metric.GetLabel()[0].GetValue(), prefix); ours {
					values[name] = metric.GetGauge().GetValue()
				}
			}
		}
		return values
	}
	hub, longAgo := NewHub(tls.Certificate{}, nil), time.Now().Add(-time.Hour)
	hub.replace(nil, &Node{Name: prefix + "removed", Since: longAgo})
	hub.replace(nil, &Node{Name: prefix + "dead", Since: longAgo})
	hub.replace(nil, &Node{Name: prefix + "restarting", Since: time.Now()})
	hub.Expect([]string{prefix + "dead", prefix + "never"})
	require.Equal(t, map[string]float64{"dead": 0, "never": 0, "restarting": 0}, exposed())
	require.Len(t, hub.Nodes(), 2)
	hub.Expect(nil)
	require.Equal(t, map[string]float64{"restarting": 0}, exposed())
}
