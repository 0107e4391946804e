package autogrow

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
)

const (
	// A volume keeps free burstFactor times what was taken in the last paceWindow: six seconds of a steady writer.
	paceWindow  = 1500 * time.Millisecond
	burstFactor = 4
	// A burst may claim no more than this, or a fifth of what is used, so that a short one cannot inflate a volume.
	burstBytes  = 768 * size.MiB
	burstInodes = 100_000

	// Step is what automatic sizes are multiples of.
	Step = 4 * size.MiB
	// inodeStep is the least growth that is sure to add inodes: one ext4 group.
	inodeStep = 128 * size.MiB

	// The time between samples assumes that an idle volume may start to fill at these rates.
	suddenBytesPerSecond  = 1e9
	suddenInodesPerSecond = 50e3
	// SampleEvery is the shortest time between samples.
	SampleEvery   = 100 * time.Millisecond
	longestSample = 5 * time.Second
)

// Pace is how much a filesystem has lately taken, with older use fading away.
type Pace struct{ Bytes, Inodes float64 }

// After returns the pace once usage has gone from before to now.
func (p Pace) After(before, now fs.Usage, elapsed time.Duration) Pace {
	windows := max(float64(elapsed)/float64(paceWindow), 1e-6)
	kept := math.Exp(-windows)
	advance := func(pace float64, before, now fs.Count) float64 {
		return max(0, pace*kept+float64(now.Used-before.Used)*(1-kept)/windows)
	}
	return Pace{advance(p.Bytes, before.Bytes, now.Bytes), advance(p.Inodes, before.Inodes, now.Inodes)}
}

// gauge is bytes or inodes, with how much of them must be free.
type gauge struct {
	fs.Count
	// The threshold is a share of the whole, or a fixed amount.
	share        float64
	fixed, burst int64
}

func gauges(t router.Thresholds, usage fs.Usage, pace Pace) (bytes, inodes gauge) {
	burst := func(pace float64, count fs.Count, most int64) int64 {
		return min(int64(burstFactor*pace), max(most, count.Used/5))
	}
	share := 1 - cmp.Or(t.UsedPercent, defaultUsedPercent)/100
	bytes = gauge{Count: usage.Bytes, share: share, burst: burst(pace.Bytes, usage.Bytes, burstBytes)}
	if t.UsedPercent == 0 {
		bytes.share, bytes.fixed = 0, t.FreeBytes
	}
	return bytes, gauge{Count: usage.Inodes, share: share, burst: burst(pace.Inodes, usage.Inodes, burstInodes)}
}

// threshold counts as df does, leaving out what the filesystem keeps for itself.
func (g gauge) threshold() int64 { return g.fixed + int64(g.share*float64(g.Used+g.Available)) }

// margin is how much can be taken before a growth is due.
func (g gauge) margin() int64 { return g.Available - max(g.threshold(), g.burst) }

// lack is how much must be added to be under the threshold with room for two bursts.
func (g gauge) lack() int64 {
	return max(int64(float64(g.threshold()-g.Available)/(1-g.share)), 2*g.burst-g.Available, 0)
}

// Decide returns the size that a volume should have and why, or 0 if it needs no growth.
func Decide(t router.Thresholds, volumeSize int64, usage fs.Usage, pace Pace) (want int64, why string) {
	bytes, inodes := gauges(t, usage, pace)
	var add int64
	explain := func(g gauge, what string) {
		why = fmt.Sprintf("%d%% of its %s are used", 100*g.Used/max(g.Used+g.Available, 1), what)
		if g.fixed > 0 {
			why = "only " + size.Format(size.RoundDown(g.Available, size.MiB)) + " is free"
		}
		if g.Available >= g.threshold() {
			why += " and it is filling fast"
		}
	}
	if inodes.Total > 0 && inodes.margin() < 0 {
		add = max(size.Scale(volumeSize, float64(inodes.lack())/float64(inodes.Total)), inodeStep)
		explain(inodes, "inodes")
	}
	if bytes.margin() < 0 {
		// A filesystem keeps a few percent of new space for itself.
		add = max(add, size.Scale(bytes.lack(), 1.05))
		explain(bytes, "bytes")
	}
	if why == "" {
		return 0, ""
	}
	return size.RoundUp(min(volumeSize+max(add, t.By.Of(volumeSize), 1), size.Max), Step), why
}

// NextSample returns how long a volume may go unwatched: less as it nears its threshold.
func NextSample(t router.Thresholds, usage fs.Usage, pace Pace) time.Duration {
	bytes, inodes := gauges(t, usage, pace)
	seconds := min(float64(bytes.margin())/suddenBytesPerSecond, float64(inodes.margin())/suddenInodesPerSecond, longestSample.Seconds())
	return max(time.Duration(seconds*float64(time.Second)), SampleEvery)
}
