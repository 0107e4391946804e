package socket

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/rig"
)

type fioJob struct{ name, options string }

var fioJobs = []fioJob{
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

// fioRounds is one way to the disk, and what each round measured there.
type fioRounds struct {
	run     func() []fioResult
	results [][]fioResult
}

// of returns one job's figure from each round.
func (r fioRounds) of(job int, figure func(fioResult) float64) (values []float64) {
	for _, round := range r.results {
		values = append(values, figure(round[job]))
	}
	return values
}

// fioCommand runs the jobs one after another on a file.
func fioCommand(file string, each time.Duration, jobs ...fioJob) []string {
	args := append(strings.Fields("fio --output-format=json --thread --ioengine=libaio --direct=1 --time_based --stonewall"),
		fmt.Sprint("--size=", fioFile), fmt.Sprint("--runtime=", each.Milliseconds(), "ms"), "--filename="+file)
	for _, job := range jobs {
		args = append(append(args, "--name=job"), strings.Fields(job.options)...)
	}
	return args
}

// fio returns a result for each of fioJobs.
func fio(b *testing.B, file string) []fioResult {
	b.Helper()
	var report struct{ Jobs []fioResult }
	require.NoError(b, json.Unmarshal([]byte(rig.Run(b, fioCommand(file, 300*time.Millisecond, fioJobs...)...)), &report))
	require.Len(b, report.Jobs, len(fioJobs))
	return report.Jobs
}
