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

// compareCrowds times the calls beside each number of volumes, which add makes, and prints the last against the first.
func compareCrowds(b *testing.B, d *rig.Driver, rounds int, counts []int, add func()) {
	b.Helper()
	lives, present := make([]life, len(counts)), 0
	for i, count := range counts {
		for ; present < count; present++ {
			add()
		}
		rig.Run(b, "sync")
		for range rounds {
			lives[i].throughSocket(b, d, rig.XFS, 300*size.MiB)
		}
	}
	for i, call := range calls {
		bench.Row(call, lives[0][i], lives[1][i], lives[2][i], bench.Ratio(lives[2][i], lives[0][i]))
	}
	fmt.Printf("| resident with %d volumes | %.1f MiB |\n", present, float64(d.Resident())/float64(size.MiB))
	var start bench.Samples
	start.Time(d.Restart)
	fmt.Printf("| restart with %d volumes | %s ms |\n", present, start.Median())
}

func BenchmarkCrowdedGroup(b *testing.B) {
	lab.Run(b, "thick-lvm", lab.LVM, func(b *testing.B) {
		d := rig.Start(b, newPool(b, rig.ThickLVM, 16*size.GiB))
		compareCrowds(b, d, 5, []int{10, 100, 200}, func() { d.Create(rig.Block, 4*size.MiB) })
	})
}

func cpuTime(b *testing.B) time.Duration {
	b.Helper()
	var usage unix.Rusage
	require.NoError(b, unix.Getrusage(unix.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkThousandVolumes compares a node with 1,000 mounted volumes with one that has 10 and 100, and then watches the 1,000.
func BenchmarkThousandVolumes(b *testing.B) {
	lab.Run(b, "thin-loop", 0, func(b *testing.B) {
		d := rig.Start(b, newPool(b, rig.ThinLoop, size.TiB).With("overcommit=1000"))
		var orders router.Orders
		compareCrowds(b, d, 41, []int{10, 100, 1000}, func() {
			v := d.Create(rig.Ext4, 512*size.MiB)
			v.Capability = rig.Capability(rig.Ext4, "noinit_itable")
			grow := router.Thresholds{UsedPercent: 80, By: size.Amount{Percent: 25}}
			orders.List = append(orders.List, router.Order{ID: v.Mount().ID, Claim: "bench/" + v.Name, Grow: grow})
		})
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
	volumes, err := volume.Start(b.Context(), volume.Config{Node: "node-a", Pools: specs, StateDir: d.StateDir(), Patience: time.Minute, Open: pool.Open})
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
