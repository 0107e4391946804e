package router

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
)

// The admin API is read-only, and listens on the loopback address alone.
const (
	AdminPort = 9811
	AdminPath = "/v1/nodes"
	// UptimeHeader says for how long the replica has run, as a Go duration.
	UptimeHeader = "Headroom-Uptime"

	statusTimeout = 10 * time.Second
)

// Status asks every node about its storage. One that is silent holds up the answer for a bounded time.
func (h *Hub) Status(ctx context.Context) []NodeStatus {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	nodes := h.Nodes()
	slices.SortFunc(nodes, func(a, b *Node) int { return cmp.Compare(a.Name, b.Name) })
	statuses := make([]NodeStatus, len(nodes))
	var asking errgroup.Group
	for i, node := range nodes {
		asking.Go(func() (err error) {
			if node.Connected() {
				if statuses[i], err = statusMethod.call(ctx, node, struct{}{}); err != nil {
					statuses[i].Error = err.Error()
				}
			}
			// The name is the one that the node proved, whatever it says now.
			statuses[i].Name, statuses[i].Connected, statuses[i].Since = node.Name, node.Connected(), node.Since
			return nil
		})
	}
	_ = asking.Wait()
	return statuses
}

// AdminHandler serves the admin API.
func (h *Hub) AdminHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+AdminPath, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set(UptimeHeader, time.Since(h.started).String())
		_ = json.NewEncoder(w).Encode(h.Status(r.Context()))
	})
	return mux
}
