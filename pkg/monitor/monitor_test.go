package monitor

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/backend/backendtest"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// flakyPool fails the first write of a claim.
type flakyPool struct {
	*backendtest.Memory
	writes atomic.Int64
}

func (p *flakyPool) SetClaim(ctx context.Context, key backend.Key, claim string) error {
	if p.writes.Add(1) == 1 {
		return errors.New("the disk is busy")
	}
	return p.Memory.SetClaim(ctx, key, claim)
}

type node struct {
	*Monitor
	disk    *flakyPool
	id      volume.ID
	reports chan router.Report
}

// run starts a node with one volume, which was made for the claim shop/first.
func run(t *testing.T, script func(*testing.T, node)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		// The bubble's clock begins before the process's did.
		time.Sleep(time.Until(start.Round(0)))
		disk := &flakyPool{Memory: backendtest.NewMemory(strings.Repeat("p", 32))}
		volumes, err := volume.Start(t.Context(), volume.Config{
			Node: "a", Pools: []pool.Spec{{Name: pool.DefaultName}}, StateDir: t.TempDir(), Patience: time.Minute,
			Open: func(_ context.Context, spec pool.Spec, _ *os.Root) (*pool.Pool, error) {
				return &pool.Pool{Spec: spec, Backend: disk}, nil
			},
		})
		require.NoError(t, err)
		defer func() { require.NoError(t, volumes.Close()) }()
		info, err := volumes.Create(t.Context(), volume.Request{Name: "data", Claim: "shop/first", Pool: pool.DefaultName, Size: size.Range{Required: size.GiB}})
		require.NoError(t, err)
		n := node{New(volumes), disk, info.ID, make(chan router.Report, 100)}
		n.listeners[n.reports] = func(error) {}
		go n.Run(t.Context())
		script(t, n)
	})
}

// order gives orders, and returns the volumes' reports of the next minute.
func (n node) order(orders router.Orders) (reports []router.Report) {
	n.obey(orders)
	time.Sleep(time.Minute)
	for len(n.reports) > 0 {
		if report := <-n.reports; report.ID != "" {
			reports = append(reports, report)
		}
	}
	return reports
}

func TestTheRecordFollowsTheClaim(t *testing.T) {
	run(t, func(t *testing.T, n node) {
		n.order(router.Orders{List: []router.Order{{ID: n.id.String(), Claim: "shop/first"}}})
		require.Zero(t, n.disk.writes.Load())
		n.order(router.Orders{List: []router.Order{{ID: n.id.String(), Claim: "shop/second"}}})
		n.order(router.Orders{Complete: true})
		require.Equal(t, "shop/second", n.Status().Volumes[0].Claim)
		require.EqualValues(t, 2, n.disk.writes.Load())
	})
}

func TestGoodHealthIsReportedOnlyWhenAskedFor(t *testing.T) {
	run(t, func(t *testing.T, n node) {
		orders := router.Orders{Complete: true, List: []router.Order{{ID: n.id.String(), Claim: "shop/first"}}}
		require.Empty(t, n.order(orders))
		orders.Unwell = []string{n.id.String()}
		reports := n.order(orders)
		require.Len(t, reports, 1)
		require.Empty(t, reports[0].Health.Findings)
	})
}

func TestADroppedPoolIsAFindingOfTheNode(t *testing.T) {
	run(t, func(t *testing.T, n node) {
		dropped := volume.ID{Node: n.id.Node, Pool: strings.Repeat("d", 32), Key: volume.KeyOf("other")}
		n.order(router.Orders{List: []router.Order{{ID: n.id.String(), Claim: "shop/first"}, {ID: dropped.String(), Claim: "shop/other"}}})
		findings := n.nodeFindings()
		require.Len(t, findings, 1)
		require.Contains(t, findings[0].Message, "pool "+dropped.Pool+" is not among this node's pools")
	})
}
