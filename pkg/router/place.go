package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// holdsTimeout keeps one stalled node from holding up placement on the others.
const holdsTimeout = 2 * time.Second

// CreateVolume implements csi.ControllerServer. It uses the first allowed node
// with room, unless some node has the volume already or may have it.
func (c *Controller) CreateVolume(ctx context.Context, req *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	request, err := driver.ParseCreate(req)
	if err != nil {
		return nil, err
	}
	ctx, unwanted := markIfUnwanted(ctx, c.Claims, request)
	nodes, away := c.candidates(ctx, req)
	// The source's own node needs no transfer.
	if i := slices.IndexFunc(nodes, func(node *Node) bool { return node.has(request.Source) }); i > 0 {
		nodes[0], nodes[i] = nodes[i], nodes[0]
	}
	if asked := len(nodes); asked > 1 || unwanted {
		var holder *Node
		if nodes, holder = askWhoHolds(ctx, nodes, req.GetName()); holder != nil {
			nodes, away = []*Node{holder}, nil
		} else if unwanted && (away != nil || len(nodes) < asked) {
			// A final answer would leave the copy on the node that is silent.
			return nil, errs.Unavailable.Errorf("its claim was deleted, and a node that may have its copy does not answer: this goes on when that is back")
		}
	}
	var full error
	for _, node := range nodes {
		c.undecided.Store(req.GetName(), node)
		response, err := c.createOn(ctx, node, req, request.Source)
		if !isFinal(err) {
			return nil, err
		}
		c.undecided.Delete(req.GetName())
		if status.Code(err) != codes.ResourceExhausted {
			return response, err
		}
		full = cmp.Or(full, err)
	}
	switch {
	case away != nil && full != nil:
		return nil, fmt.Errorf("no connected node has room, and %w", away)
	case len(nodes) > 1:
		return nil, errs.NoSpace.Errorf("none of %d nodes has room; the first said: %s", len(nodes), status.Convert(full).Message())
	}
	return nil, cmp.Or(away, full, errs.Unavailable.Errorf("no node answers: check the headroom-node pods"))
}

func (n *Node) has(source *volume.ID) bool {
	return source != nil && source.Node == volume.NodeHash(n.Name)
}

func (c *Controller) createOn(ctx context.Context, node *Node, req *csi.CreateVolumeRequest, source *volume.ID) (*csi.CreateVolumeResponse, error) {
	if source != nil && !node.has(source) {
		var revoke func()
		ctx, revoke = c.Hub.order(ctx, node, *source)
		defer revoke()
	}
	return send(ctx, node, csi.ControllerClient.CreateVolume, req)
}

// isFinal reports whether the node has said what became of the volume.
func isFinal(err error) bool {
	unknown := []codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.Internal}
	return !errors.Is(err, errs.Unavailable) && !slices.Contains(unknown, status.Code(err))
}

// candidates returns the connected nodes that may take the volume, best first, and why one other cannot be asked.
func (c *Controller) candidates(ctx context.Context, req *csi.CreateVolumeRequest) (nodes []*Node, away error) {
	var values []string
	requirement := req.GetAccessibilityRequirements()
	for _, topology := range slices.Concat(requirement.GetPreferred(), requirement.GetRequisite()) {
		if value, ok := topology.GetSegments()[driver.TopologyKey]; ok && !slices.Contains(values, value) {
			values = append(values, value)
		}
	}
	if len(requirement.GetRequisite()) == 0 {
		values = append(values, c.everyNode(req.GetName())...)
	}
	if stored, ok := c.undecided.Load(req.GetName()); ok {
		if node, _ := stored.(*Node); slices.Contains(values, driver.TopologyValue(node.Name)) {
			values = []string{driver.TopologyValue(node.Name)}
		}
	}
	for _, value := range values {
		if node, err := c.reachTopology(ctx, value); err != nil {
			away = cmp.Or(away, err)
		} else if !slices.Contains(nodes, node) {
			nodes = append(nodes, node)
		}
	}
	return nodes, away
}

// everyNode returns topology values in an order that depends on the name, so that volumes spread.
func (c *Controller) everyNode(name string) (values []string) {
	for _, node := range c.Hub.Nodes() {
		values = append(values, driver.TopologyValue(node.Name))
	}
	slices.SortFunc(values, func(a, b string) int { return cmp.Compare(volume.KeyOf(name+a), volume.KeyOf(name+b)) })
	return values
}

// askWhoHolds finds the node on which another replica, or an earlier call, began the volume. It also returns the nodes that answered.
func askWhoHolds(ctx context.Context, nodes []*Node, name string) (answered []*Node, holder *Node) {
	ctx, cancel := context.WithTimeout(ctx, holdsTimeout)
	defer cancel()
	answers, failures := make([]holdsResponse, len(nodes)), make([]error, len(nodes))
	var asking sync.WaitGroup
	for i, node := range nodes {
		asking.Go(func() { answers[i], failures[i] = holds.call(ctx, node, holdsRequest{name}) })
	}
	asking.Wait()
	for i, node := range nodes {
		if answers[i].Holds {
			return nil, node
		}
		if failures[i] == nil {
			answered = append(answered, node)
		}
	}
	return answered, nil
}
