package size

import (
	"strconv"
	"strings"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// Amount is a number of bytes or a share of some whole.
type Amount struct {
	Bytes   int64   `json:"bytes,omitempty"`
	Percent float64 `json:"percent,omitempty"`
}

// ParseAmount reads a size, or a percentage below 100 such as "25%".
func ParseAmount(text string) (Amount, error) { return parseAmount(text, 100) }

// ParseIncrease reads a size or a percentage to add, which may be 100% or more.
func ParseIncrease(text string) (Amount, error) { return parseAmount(text, 100_000) }

func parseAmount(text string, below float64) (Amount, error) {
	number, isShare := strings.CutSuffix(strings.TrimSpace(text), "%")
	if !isShare {
		bytes, err := Parse(text)
		// "25" or "0.25" was surely not meant as bytes.
		if err == nil && bytes > 0 && bytes <= 100 {
			return Amount{}, errs.Invalid.Errorf("%q is ambiguous: write a percentage such as 25%% or a size such as 25Gi", text)
		}
		return Amount{Bytes: bytes}, err
	}
	percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if inRange := percent >= 0 && percent < below; err != nil || !inRange {
		return Amount{}, errs.Invalid.Errorf("%q is not a percentage from 0%% up to, but not including, %.0f%%", text, below)
	}
	return Amount{Percent: percent}, nil
}

// Of returns the amount in bytes.
func (a Amount) Of(whole int64) int64 { return a.Bytes + int64(float64(whole)*a.Percent/100) }

// Scale multiplies bytes by an overcommit ratio.
func Scale(bytes int64, ratio float64) int64 {
	return int64(min(float64(bytes)*ratio, float64(1024*Max)))
}
