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

func (s Samples) milliseconds() (values []float64) {
	for _, one := range s {
		values = append(values, float64(one)/float64(time.Millisecond))
	}
	return values
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)-1)+0.5)]
}

// Quantile returns milliseconds.
func (s Samples) Quantile(q float64) float64 { return quantile(s.milliseconds(), q) }

// Median prints the median alone, in milliseconds.
func (s Samples) Median() string { return figure(s.Quantile(0.5)) }

func (s Samples) String() string { return Spread(s.milliseconds(), " ms") }

// Spread prints the median, and the 10th to the 90th percentile.
func Spread(values []float64, unit string) string {
	return fmt.Sprintf("%s%s (%s to %s)", figure(quantile(values, 0.5)), unit, figure(quantile(values, 0.1)), figure(quantile(values, 0.9)))
}

// figure keeps about three digits.
func figure(value float64) string {
	return fmt.Sprintf("%.*f", min(max(2-int(math.Floor(math.Log10(value))), 0), 2), value)
}

// Ratio prints the ratio of two medians.
func Ratio(ours, theirs Samples) string {
	return fmt.Sprintf("%.2f", ours.Quantile(0.5)/theirs.Quantile(0.5))
}

// Row prints a row of a Markdown table.
func Row(cells ...any) {
	for _, cell := range cells {
		fmt.Print("| ", cell, " ")
	}
	fmt.Println("|")
}

// Compare prints a row with both and the ratio of their medians.
func Compare(name string, ours, theirs Samples) { Row(name, ours, theirs, Ratio(ours, theirs)) }
