package socket

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func whileMounted(b *testing.B, device, point string, use func(file string)) {
	b.Helper()
	require.NoError(b, lab.MountAt(point, device, rig.Ext4, ""))
	use(point + "/data")
	require.NoError(b, unix.Unmount(point, 0))
}

func fioOnDevice(b *testing.B, device, point string) (results []fioResult) {
	b.Helper()
	whileMounted(b, device, point, func(file string) { results = fio(b, file) })
	return results
}

// bypassMapper returns a function that runs fio on a thick LVM volume's own filesystem, through a partition over the same sectors.
func bypassMapper(b *testing.B, pool *rig.Pool, v *rig.Volume) func() []fioResult {
	b.Helper()
	var length, start string
	_, err := fmt.Sscanf(rig.Run(b, "dmsetup", "table", v.Path()), "0 %s linear %s %s", &length, new(string), &start)
	require.NoError(b, err)
	disk, point := pool.Devices[0], rig.Dir(b)
	return func() []fioResult {
		pool.Run(b, "lvchange", "--activate", "n", v.Path())
		rig.Run(b, "addpart", disk, "1", start, length)
		defer rig.Run(b, "delpart", disk, "1")
		return fioOnDevice(b, disk+"p1", point)
	}
}

// BenchmarkDataPath compares a volume with the same device made by hand, and with ext4 straight on the disk beneath.
// Each round runs the three in a new order, and the shares are the medians of the rounds' own.
// Every device is mounted afresh for each run: that restarts its journal on blocks that are already allocated, which speeds up fsync.
func BenchmarkDataPath(b *testing.B) {
	const rounds, bytes = 41, 2 * size.GiB
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM} {
		lab.Run(b, kind.Name, kind.Need(), func(b *testing.B) {
			pool := newPool(b, kind, 4*bytes)
			v, point := rig.Start(b, pool).Create(rig.Ext4, bytes).Mount(), rig.Dir(b)
			fill(b, v.DataPath(), fioFile, false)
			v.Unmount()
			var (
				raw    fioRounds
				device string
			)
			if kind.LVM {
				// An active volume of the same group would keep its disk from being mounted.
				other := newPool(b, kind, bytes)
				other.Run(b, "lvcreate", "--size", fmt.Sprint(bytes, "b"), "--name", "plain", other.Group)
				device, raw.run = "/dev/"+other.Group+"/plain", bypassMapper(b, pool, v)
			} else {
				sizeImage(b, pool, pool.Dir+"/plain", bytes)
				fill(b, pool.Dir+"/data", fioFile, false)
				device = rig.Run(b, "losetup", "--find", "--show", "--direct-io=on", pool.Dir+"/plain")
				raw.run = func() []fioResult { return fio(b, pool.Dir+"/data") }
			}
			rig.Run(b, "mkfs.ext4", "-q", "-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=0", device)
			whileMounted(b, device, point, func(file string) { fill(b, file, fioFile, false) })
			handMade := fioRounds{run: func() []fioResult { return fioOnDevice(b, device, point) }}
			ours := fioRounds{run: func() []fioResult {
				defer v.Unmount()
				return fio(b, v.Mount().DataPath())
			}}
			all, random := []*fioRounds{&ours, &handMade, &raw}, rand.New(rand.NewPCG(7, 2))
			for range rounds {
				for _, i := range random.Perm(len(all)) {
					all[i].results = append(all[i].results, all[i].run())
				}
			}
			for i, job := range fioJobs {
				rates := ours.of(i, fioResult.rate)
				share := func(other fioRounds) string {
					shares := other.of(i, fioResult.rate)
					for round := range shares {
						shares[round] = 100 * rates[round] / shares[round]
					}
					return bench.Spread(shares, "%")
				}
				bench.Row(kind.Name, place(), job.name, bench.Spread(rates, "/s"), share(handMade), share(raw),
					bench.Spread(ours.of(i, fioResult.cost), " µs"), bench.Spread(raw.of(i, fioResult.cost), " µs"))
			}
		})
	}
}

// innermostLayer matches the entries to the device mapper, and those by which it hands a finished request back to the filesystem.
var innermostLayer = regexp.MustCompile(`\b(dm_submit_bio|dm_wq_work|clone_endio|iomap_dio_bio_end_io|end_bio_bh_io_sync)\b`)

// BenchmarkMapperProfile samples the busy processors during each job on a thick LVM volume.
// It gives the shares in which the device mapper, with all that it calls, submits and completes requests.
func BenchmarkMapperProfile(b *testing.B) {
	lab.Run(b, rig.ThickLVM.Name, lab.LVM, func(b *testing.B) {
		file := rig.Start(b, newPool(b, rig.ThickLVM, 2*size.GiB)).Create(rig.Ext4, size.GiB).Mount().DataPath()
		samples := rig.Dir(b) + "/samples"
		fill(b, file, fioFile, false)
		for _, job := range fioJobs {
			record := []string{"perf", "record", "--quiet", "--all-cpus", "-g", "--no-buildid", "--no-buildid-cache", "--event=cpu-clock:I", "--freq=499", "--output=" + samples}
			rig.Run(b, append(record, fioCommand(file, 6*time.Second, job)...)...)
			stacks := strings.Split(rig.Run(b, "perf", "script", "--fields=ip,sym", "--input="+samples), "\n\n")
			counts := map[string]int{}
			for _, stack := range stacks {
				counts[innermostLayer.FindString(stack)]++
			}
			require.Positive(b, counts["dm_submit_bio"], "perf sees the kernel's stacks")
			share := func(count int) string { return fmt.Sprintf("%.1f%%", 100*float64(count)/float64(len(stacks))) }
			bench.Row(job.name, len(stacks), share(counts["dm_submit_bio"]+counts["dm_wq_work"]), share(counts["clone_endio"]))
		}
	})
}

// BenchmarkStall gives the longest that a writer's fsync took during a growth, and in the same time without one.
func BenchmarkStall(b *testing.B) {
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM, rig.ThinLVM} {
		for _, filesystem := range []string{rig.Ext4, rig.XFS} {
			lab.Run(b, kind.Name+"/"+filesystem, kind.Need(filesystem), func(b *testing.B) {
				v := rig.Start(b, newPool(b, kind, 16*size.GiB)).Create(filesystem, size.GiB).Mount()
				writer := rig.StartWriter(b, v.DataPath())
				var growing, idle bench.Samples
				for range 11 {
					start, _ := time.Now(), writer.Longest()
					v.Grow(v.Size + size.GiB)
					writer.Advance()
					growing = append(growing, writer.Longest())
					time.Sleep(time.Since(start))
					idle = append(idle, writer.Longest())
				}
				bench.Row(kind.Name+", "+filesystem, place(), growing, idle)
			})
		}
	}
}
