package socket

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/monitor"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

var calls = []string{"create", "stage", "publish", "stats", "grow", "capacity", "unpublish", "unstage", "delete"}

// timeCalls takes new xfs volumes through their life.
func timeCalls(b *testing.B, d *rig.Driver) []bench.Samples {
	b.Helper()
	times := make([]bench.Samples, len(calls))
	for range 41 {
		v := d.Plan(rig.XFS, size.GiB)
		for i, call := range []func() error{
			v.Create, v.Stage, v.Publish,
			func() error { _, err := v.Stats(); return err },
			func() error { _, err := v.Expand(2 * size.GiB); return err },
			func() error { d.Capacity("default"); return nil },
			v.Unpublish, v.Unstage, v.Delete,
		} {
			times[i].Time(func() { require.NoError(b, call()) })
		}
	}
	return times
}

func cpuTime(b *testing.B) time.Duration {
	b.Helper()
	var usage unix.Rusage
	require.NoError(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkThousandVolumes compares a node with 1,000 mounted volumes with one that has 10, and then watches the 1,000.
func BenchmarkThousandVolumes(b *testing.B) {
	lab.Run(b, "thin-loop", 0, func(b *testing.B) {
		d := rig.Start(b, newPool(b, rig.ThinLoop, size.TiB).With("overcommit=1000"))
		var orders router.Orders
		fillTo := func(count int) {
			for len(orders.List) < count {
				v := d.Create(rig.Ext4, 512*size.MiB)
				v.Capability = rig.Capability(rig.Ext4, "noinit_itable")
				grow := router.Thresholds{UsedPercent: 80, By: size.Amount{Percent: 25}}
				orders.List = append(orders.List, router.Order{ID: v.Mount().ID, Claim: "bench/" + v.Name, Grow: grow})
			}
			rig.Run(b, "sync")
		}
		fillTo(10)
		few := timeCalls(b, d)
		fillTo(1000)
		for i, many := range timeCalls(b, d) {
			bench.Compare(calls[i], many, few[i])
		}
		fmt.Printf("| resident with 1,000 volumes | %.1f MiB |\n", float64(d.Resident())/float64(size.MiB))
		var start bench.Samples
		start.Time(d.Restart)
		fmt.Printf("| restart with 1,000 volumes | %.0f ms |\n", start.Quantile(0.5))
		d.Kill()
		fmt.Printf("| watching 1,000 idle 512Mi volumes | %.2f%% of a core |\n", 100*watchingCost(b, d, orders))
	})
}

// watchingCost runs a node's monitor in this process, which does nothing else meanwhile.
func watchingCost(b *testing.B, d *rig.Driver, orders router.Orders) float64 {
	b.Helper()
	slog.SetLogLoggerLevel(slog.LevelWarn)
	specs, err := pool.ParseSpecs([]string{d.Pool.Settings}, size.Amount{})
	require.NoError(b, err)
	volumes, err := volume.Start(b.Context(), volume.Config{Node: "node-a", Pools: specs, StateDir: d.StateDir(), Patience: time.Minute})
	require.NoError(b, err)
	ctx, stop := context.WithCancel(b.Context())
	defer func() { stop(); require.NoError(b, volumes.Close()) }()
	watcher, given := monitor.New(volumes), make(chan router.Orders, 1)
	given <- orders
	reports := make(chan router.Report, 100)
	go watcher.Run(ctx)
	go func() {
		_ = watcher.Watch(ctx, func() (router.Orders, error) { return <-given, nil }, func(report router.Report) error { reports <- report; return nil })
	}()
	const settle, span = 3 * time.Second, time.Minute
	time.Sleep(settle)
	before := cpuTime(b)
	time.Sleep(span)
	cost := float64(cpuTime(b)-before) / float64(span)

	require.Empty(b, reports)
	last := orders.List[len(orders.List)-1]
	id, _ := volume.ParseID(last.ID)
	rig.Run(b, "fallocate", "--length", "400M", volumes.Examine(id).Staging+"/filler")
	require.Equal(b, last.ID, (<-reports).ID, "the monitor was really watching")
	return cost
}
