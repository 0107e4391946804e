package socket

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

var fioJobs = []struct{ name, options string }{
	{"4 KiB random reads", "--rw=randread --bs=4k --iodepth=16"},
	{"4 KiB random writes", "--rw=randwrite --bs=4k --iodepth=16"},
	{"1 MiB sequential writes", "--rw=write --bs=1m --iodepth=4"},
	{"4 KiB writes, each with an fsync", "--rw=write --bs=4k --fsync=1"},
}

const fioFile = 512 * size.MiB

type fioResult struct {
	Read, Write struct{ IOPS float64 }
	// Kernel is the percentage of the time that fio's thread ran in the kernel.
	Kernel float64 `json:"sys_cpu"`
}

func (r fioResult) rate() float64 { return r.Read.IOPS + r.Write.IOPS }

// cost returns the microseconds of that time for each operation.
func (r fioResult) cost() float64 { return r.Kernel * 1e4 / r.rate() }

// fioCommand runs one job on each file in turn.
func fioCommand(options string, files ...string) []string {
	args := append(strings.Fields("fio --output-format=json --thread --ioengine=libaio --direct=1 --time_based --runtime=700ms --stonewall "+options), fmt.Sprint("--size=", fioFile))
	for _, file := range files {
		args = append(args, "--name=job", "--filename="+file)
	}
	return args
}

func fio(b *testing.B, options string, files ...string) []fioResult {
	b.Helper()
	var report struct{ Jobs []fioResult }
	require.NoError(b, json.Unmarshal([]byte(rig.Run(b, fioCommand(options, files...)...)), &report))
	require.Len(b, report.Jobs, len(files))
	return report.Jobs
}

func mountNewExt4(b *testing.B, device string) string {
	b.Helper()
	point := rig.Dir(b) + "/mount"
	rig.Run(b, "mkfs.ext4", "-q", "-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=0", device)
	rig.Run(b, "mount", "-o", "X-mount.mkdir", device, point)
	return point
}

// BenchmarkDataPath compares a volume with the same device made by hand, and with ext4 straight on the disk beneath.
// Each round runs the three back to back, in a new order, and the shares are the medians of the rounds' own.
func BenchmarkDataPath(b *testing.B) {
	const rounds, bytes = 15, 2 * size.GiB
	for _, kind := range []rig.Kind{rig.ThickLoop, rig.ThickLVM} {
		lab.Run(b, kind.Name, kind.Need(), func(b *testing.B) {
			pool := newPool(b, kind, 4*bytes)
			device, raw := "/dev/"+pool.Group+"/plain", pool.Dir
			if kind.LVM {
				pool.Run(b, "lvcreate", "--size", fmt.Sprint(bytes, "b"), "--name", "plain", pool.Group)
				raw = mountNewExt4(b, rig.Disk(b, rig.Dir(b), bytes))
			} else {
				sizeImage(b, pool, pool.Dir+"/plain", bytes)
				device = rig.Run(b, "losetup", "--find", "--show", "--direct-io=on", pool.Dir+"/plain")
			}
			v := rig.Start(b, pool).Create(rig.Ext4, bytes).Mount()
			files := []string{v.DataPath(), mountNewExt4(b, device) + "/data", raw + "/data"}
			for _, file := range files {
				fill(b, file, fioFile, false)
			}
			random := rand.New(rand.NewPCG(7, 2))
			for _, job := range fioJobs {
				var rates, ofHandMade, ofRaw, cost, rawCost []float64
				for range rounds {
					order := random.Perm(len(files))
					results := make([]fioResult, len(files))
					for i, result := range fio(b, job.options, files[order[0]], files[order[1]], files[order[2]]) {
						results[order[i]] = result
					}
					rate := results[0].rate()
					rates, ofHandMade, ofRaw = append(rates, rate), append(ofHandMade, 100*rate/results[1].rate()), append(ofRaw, 100*rate/results[2].rate())
					cost, rawCost = append(cost, results[0].cost()), append(rawCost, results[2].cost())
				}
				bench.Row(kind.Name, place(), job.name, bench.Spread(rates, "/s"), bench.Spread(ofHandMade, "%"), bench.Spread(ofRaw, "%"),
					bench.Spread(cost, " µs"), bench.Spread(rawCost, " µs"))
			}
		})
	}
}

// BenchmarkMapperProfile samples both processors during each job on a thick LVM volume, and gives the share of each part of the system.
func BenchmarkMapperProfile(b *testing.B) {
	lab.Run(b, rig.ThickLVM.Name, lab.LVM, func(b *testing.B) {
		file := rig.Start(b, newPool(b, rig.ThickLVM, 2*size.GiB)).Create(rig.Ext4, size.GiB).Mount().DataPath()
		samples := rig.Dir(b) + "/samples"
		fill(b, file, fioFile, false)
		for _, job := range fioJobs {
			record := []string{"perf", "record", "--quiet", "--all-cpus", "--no-buildid", "--no-buildid-cache", "--event=cpu-clock:I", "--freq=499", "--output=" + samples}
			rig.Run(b, append(record, fioCommand(job.options+" --runtime=6s", file)...)...)
			report := rig.Run(b, "perf", "report", "--quiet", "--stdio", "--sort=dso", "--percent-limit=1", "--input="+samples)
			bench.Row(job.name, strings.Join(strings.Fields(report), " "))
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
