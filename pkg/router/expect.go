package router

import (
	"time"

	"github.com/headroom-csi/headroom/pkg/metrics"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// forgetAfter is above capacityGrace, which a node whose driver restarts must get in full.
const forgetAfter = time.Minute

// Expect says which nodes should be connected. Each shows in the metric even if it never connects, and any other that has left is forgotten.
func (h *Hub) Expect(names []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	expected := make(map[string]bool, len(names))
	for _, name := range names {
		expected[name] = true
		if !h.published[name] {
			h.publish(name, false)
		}
	}
	for name := range h.published {
		hash := volume.NodeHash(name)
		node := h.nodes[hash]
		recent := node != nil && (node.Connected() || time.Since(node.Since) < forgetAfter)
		if !expected[name] && !recent {
			delete(h.nodes, hash)
			delete(h.published, name)
			metrics.NodeConnected.DeleteLabelValues(name)
		}
	}
}

// publish needs h.mu.
func (h *Hub) publish(name string, connected bool) {
	value := 0.0
	if connected {
		value = 1
	}
	h.published[name] = true
	metrics.NodeConnected.WithLabelValues(name).Set(value)
}
