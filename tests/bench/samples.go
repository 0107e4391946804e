// Package bench holds what the benchmarks share. Run them with `make bench`.
package bench

import (
	"fmt"
	"math"
	"slices"
	"time"
)

// Samples are the times of one action.
type Samples []time.Duration

// Time runs an action and adds its time.
func (s *Samples) Time(action func()) {
	start := time.Now()
	action()
	*s = append(*s, time.Since(start))
}

// Quantile returns milliseconds.
func (s Samples) Quantile(q float64) float64 {
	return float64(slices.Sorted(slices.Values(s))[int(q*float64(len(s)-1)+0.5)]) / float64(time.Millisecond)
}

// String prints the median, and the 10th to the 90th percentile.
func (s Samples) String() string {
	return fmt.Sprintf("%s ms (%s to %s)", figure(s.Quantile(0.5)), figure(s.Quantile(0.1)), figure(s.Quantile(0.9)))
}

// figure keeps about three digits.
func figure(value float64) string {
	return fmt.Sprintf("%.*f", min(max(2-int(math.Floor(math.Log10(value))), 0), 2), value)
}

// Compare prints a table row with both and the ratio of their medians.
func Compare(name string, ours, theirs Samples) {
	fmt.Printf("| %s | %s | %s | %.2f |\n", name, ours, theirs, ours.Quantile(0.5)/theirs.Quantile(0.5))
}
