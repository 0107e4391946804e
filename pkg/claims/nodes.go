package claims

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/volume"
)

const expectEvery = 10 * time.Second

// TrackNodes passes on which nodes should be connected, again and again until ctx ends. It reads only caches.
func (k *Keeper) TrackNodes(ctx context.Context, expect func(names []string)) {
	select {
	case <-ctx.Done():
	case <-k.ready:
	}
	wait.UntilWithContext(ctx, func(context.Context) { expect(k.expectedNodes()) }, expectEvery)
}

// expectedNodes includes one that has claims and no driver, since kubelet drops the registration of a driver that stops.
func (k *Keeper) expectedNodes() (names []string) {
	nodes, _ := k.nodes.List(labels.Everything())
	for _, node := range nodes {
		if driver.RunsOn(*node) || k.orders.hasAny(volume.NodeHash(node.Name)) {
			names = append(names, node.Name)
		}
	}
	return names
}

func (b *orderBook) hasAny(node string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.orders[node]) > 0
}
