// Package bench times the driver beside the bare tools. Run it with `make bench`.
package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/headroom-csi/headroom/tests/lab"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Driver) }

// samples are the times of one action.
type samples []time.Duration

func (s *samples) time(action func()) {
	start := time.Now()
	action()
	*s = append(*s, time.Since(start))
}

func (s samples) quantile(q float64) float64 {
	return float64(slices.Sorted(slices.Values(s))[int(q*float64(len(s)-1)+0.5)]) / float64(time.Millisecond)
}

func (s samples) String() string {
	return fmt.Sprintf("%.3g ms (%.3g to %.3g)", s.quantile(0.5), s.quantile(0.1), s.quantile(0.9))
}

// compare prints a table row with two medians, their 10th to 90th percentiles, and their ratio.
func compare(name string, ours, theirs samples) {
	place := "host"
	if lab.InGuest() {
		place = "guest"
	}
	fmt.Printf("| %s | %s | %s | %s | %.2f |\n", name, place, ours, theirs, ours.quantile(0.5)/theirs.quantile(0.5))
}
