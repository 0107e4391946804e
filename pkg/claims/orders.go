package claims

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// orderBook holds each node's orders, by the hash of its name and then by volume id.
type orderBook struct {
	mu     sync.Mutex
	orders map[string]map[string]router.Order
	feeds  map[string]*feed
}

// feed is the changes that a connected node has yet to be sent.
type feed struct {
	unsent map[string]router.Order
	wake   chan struct{}
}

func (b *orderBook) set(id volume.ID, order router.Order) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.orders == nil {
		b.orders = map[string]map[string]router.Order{}
	}
	if b.orders[id.Node] == nil {
		b.orders[id.Node] = map[string]router.Order{}
	}
	if b.orders[id.Node][order.ID] != order {
		b.orders[id.Node][order.ID] = order
		b.pass(id.Node, order)
	}
}

// withdraw leaves the order if the volume has gone to another claim meanwhile.
func (b *orderBook) withdraw(id volume.ID, claim string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.orders[id.Node][id.String()].Claim == claim {
		delete(b.orders[id.Node], id.String())
		b.pass(id.Node, router.Order{ID: id.String()})
	}
}

func (b *orderBook) pass(node string, order router.Order) {
	if f := b.feeds[node]; f != nil {
		f.unsent[order.ID] = order
		select {
		case f.wake <- struct{}{}:
		default:
		}
	}
}

// follow sends a node all its orders, and then each change.
func (b *orderBook) follow(ctx context.Context, node string, send func(router.Orders) error) error {
	f := &feed{unsent: map[string]router.Order{}, wake: make(chan struct{}, 1)}
	b.mu.Lock()
	if b.feeds == nil {
		b.feeds = map[string]*feed{}
	}
	b.feeds[node] = f
	orders := router.Orders{Complete: true, List: slices.Collect(maps.Values(b.orders[node]))}
	b.mu.Unlock()
	for {
		if err := send(orders); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-f.wake:
		}
		b.mu.Lock()
		orders = router.Orders{List: slices.Collect(maps.Values(f.unsent))}
		clear(f.unsent)
		b.mu.Unlock()
	}
}

// claimOf finds only the volumes of that node, so a node can report on no other's.
func (b *orderBook) claimOf(node, id string) string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.orders[node][id].Claim
}

// Attend exchanges orders and reports with a node until ctx ends.
func (k *Keeper) Attend(ctx context.Context, node *router.Node) {
	select {
	case <-ctx.Done():
	case <-k.ready:
	}
	_ = wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		err := k.exchange(ctx, node.Name, node.Watch)
		slog.DebugContext(ctx, "a node's reports ended", "node", node.Name, "error", err)
		// A node of an earlier release has none.
		return status.Code(err) == codes.Unimplemented, nil
	})
}

type reportStream = grpc.BidiStreamingClient[router.Orders, router.Report]

func (k *Keeper) exchange(ctx context.Context, node string, watch func(context.Context) (reportStream, error)) error {
	group, ctx := errgroup.WithContext(ctx)
	stream, err := watch(ctx)
	if err != nil {
		return err
	}
	hash := volume.NodeHash(node)
	defer k.dropNeeds(hash)
	group.Go(func() error {
		return k.orders.follow(ctx, hash, func(orders router.Orders) error {
			if orders.Complete {
				orders.Unwell = k.unwell(hash)
			}
			return stream.Send(&orders)
		})
	})
	group.Go(func() error {
		for {
			report, err := stream.Recv()
			if err != nil {
				return err
			}
			if report.ID != "" {
				k.accept(hash, report)
				continue
			}
			k.noteNodeHealth(hash, report.Health)
			if err := k.reportNodeHealth(ctx, node, report.Health); err != nil {
				return err
			}
		}
	})
	return group.Wait()
}

func hasFindings(health *router.Health) bool { return health != nil && len(health.Findings) > 0 }

func (k *Keeper) noteNodeHealth(node string, health *router.Health) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if hasFindings(health) {
		k.unwellNodes[node] = true
	} else {
		delete(k.unwellNodes, node)
	}
}

// unwell returns a node's router.Orders.Unwell.
func (k *Keeper) unwell(node string) (ids []string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.unwellNodes[node] {
		ids = append(ids, "")
	}
	for _, memory := range k.kept {
		if memory.id.Node == node && hasFindings(memory.health) {
			ids = append(ids, memory.id.String())
		}
	}
	return ids
}

// dropNeeds forgets what a node asked for on a stream that has ended. It repeats a need that still holds, but cannot withdraw one after a restart.
func (k *Keeper) dropNeeds(node string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for name, memory := range k.kept {
		if memory.id.Node == node && memory.need != nil {
			memory.need = nil
			k.queue.Add(name)
		}
	}
}

func (k *Keeper) accept(node string, report *router.Report) {
	name, err := cache.ParseObjectName(k.orders.claimOf(node, report.ID))
	k.mu.Lock()
	defer k.mu.Unlock()
	memory := k.kept[name]
	if err != nil || memory == nil || memory.id.String() != report.ID {
		return
	}
	if report.Health != nil {
		memory.health = report.Health
	}
	if report.Need != nil {
		memory.need = report.Need
	}
	k.queue.Add(name)
}
