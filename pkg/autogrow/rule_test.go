package autogrow

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/fs"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
)

const mib, gib = size.MiB, size.GiB

var defaults = router.Thresholds{UsedPercent: 80, By: size.Amount{Percent: 25}}

// ext4 models a volume: 2% goes to tables, and there is an inode for each 16 KiB.
func ext4(volumeSize, bytes, inodes int64) fs.Usage {
	total, most := volumeSize-volumeSize/50, volumeSize/(16*size.KiB)
	return fs.Usage{Bytes: fs.Count{Total: total, Used: bytes, Available: total - bytes}, Inodes: fs.Count{Total: most, Used: inodes, Available: most - inodes}}
}

func TestDecide(t *testing.T) {
	for name, c := range map[string]struct {
		thresholds    router.Thresholds
		bytes, inodes int64
		pace          Pace
		want          int64
		why           string
	}{
		"under the threshold": {defaults, 800 * mib, 10, Pace{}, 0, ""},
		"over it":             {defaults, 810 * mib, 10, Pace{}, 1280 * mib, "80% of its bytes are used"},
		"inodes":              {defaults, mib, 53000, Pace{}, 1280 * mib, "80% of its inodes are used"},
		"a small burst":       {defaults, 20 * mib, 10, Pace{Bytes: 20e6}, 0, ""},
		"a fast writer":       {defaults, 500 * mib, 10, Pace{Bytes: 150e6}, 1700 * mib, "49% of its bytes are used and it is filling fast"},
		"by an amount":        {router.Thresholds{UsedPercent: 50, By: size.Amount{Bytes: 5 * gib}}, 600 * mib, 10, Pace{}, 6 * gib, "59% of its bytes are used"},
		"an amount left":      {router.Thresholds{FreeBytes: 2 * gib, By: defaults.By}, 0, 10, Pace{}, 2124 * mib, "only 1003Mi is free"},
	} {
		want, why := Decide(c.thresholds, gib, ext4(gib, c.bytes, c.inodes), c.pace)
		require.Equal(t, size.Format(c.want), size.Format(want), name)
		require.Equal(t, c.why, why, name)
	}
}

func TestOneGrowthIsEnoughForAnIdleVolume(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 6))
	for range 20000 {
		volumeSize := 16 * mib << random.IntN(20)
		thresholds := router.Thresholds{UsedPercent: float64(1 + random.IntN(99)), By: size.Amount{Percent: float64(1 + random.IntN(200))}}
		if random.IntN(2) == 0 {
			thresholds.UsedPercent, thresholds.FreeBytes = 0, 1+random.Int64N(4*volumeSize)
		}
		empty := ext4(volumeSize, 0, 0)
		bytes, inodes := random.Int64N(empty.Bytes.Total+1), random.Int64N(empty.Inodes.Total+1)
		want, _ := Decide(thresholds, volumeSize, ext4(volumeSize, bytes, inodes), Pace{})
		if want == 0 {
			continue
		}
		require.True(t, want%Step == 0 && want >= volumeSize+thresholds.By.Of(volumeSize))
		again, why := Decide(thresholds, want, ext4(want, bytes, inodes), Pace{})
		require.Zero(t, again, "%+v, from %d to %d with %d bytes and %d inodes: %s", thresholds, volumeSize, want, bytes, inodes, why)
	}
}

// simulate lets a writer loose on an idle 512Mi volume. It returns the final size, or 0 if the writer met the end.
func simulate(bytesPerSecond float64, data int64, reaction time.Duration) int64 {
	const tick = 10 * time.Millisecond
	var (
		volumeSize, used, wanted    = 512 * mib, int64(0), int64(0)
		pace                        Pace
		last                        = ext4(volumeSize, 0, 0)
		sampled, next, grown, clock time.Duration
	)
	for next = NextSample(defaults, last, pace); used < data || wanted > 0; clock += tick {
		if wanted > 0 && clock >= grown {
			volumeSize, wanted = wanted, 0
		}
		used = min(used+int64(bytesPerSecond*tick.Seconds()), data)
		usage := ext4(volumeSize, used, 0)
		if usage.Bytes.Available < 0 {
			return 0
		}
		if clock < next {
			continue
		}
		pace, last, sampled = pace.After(last, usage, clock-sampled), usage, clock
		if next = clock + NextSample(defaults, usage, pace); wanted == 0 {
			wanted, _ = Decide(defaults, volumeSize, usage, pace)
			grown = clock + reaction
		}
	}
	return volumeSize
}

func TestSimulatedWriters(t *testing.T) {
	for _, c := range []struct {
		rate     float64
		reaction time.Duration
	}{{1e6, time.Minute}, {20e6, 5 * time.Second}, {100e6, 2500 * time.Millisecond}, {300e6, 700 * time.Millisecond}, {1e9, 50 * time.Millisecond}} {
		final := simulate(c.rate, 4*gib, c.reaction)
		require.Positive(t, final, "%+v", c)
		require.LessOrEqual(t, final, 4*gib*16/10, "%+v", c)
	}
	require.Zero(t, simulate(100e6, 4*gib, 5*time.Second), "past the documented bound")
}

func TestSamplesComeCloserNearTheThreshold(t *testing.T) {
	at := func(used int64) time.Duration { return NextSample(defaults, ext4(100*gib, used, 0), Pace{}) }
	require.Equal(t, longestSample, at(0))
	require.InDelta(t, 1.5, at(77*gib).Seconds(), 0.1)
	require.Equal(t, SampleEvery, at(79*gib))
}
