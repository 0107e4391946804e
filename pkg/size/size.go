// Package size parses, prints and rounds byte counts.
package size

import (
	"fmt"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/headroom-csi/headroom/pkg/errs"
)

// Binary units.
const (
	KiB int64 = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
	PiB
)

// Max is the largest size of a volume or a setting. Sums of such sizes cannot overflow.
const Max = PiB

var quantity = regexp.MustCompile(`^\+?([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([eE][0-9]{1,2}|[a-zA-Z]{0,3})$`)

// Parse reads a Kubernetes quantity as bytes. It also takes spellings that can
// mean only one thing, such as "2 GiB", and refuses those that can mean two.
func Parse(text string) (int64, error) {
	parts := quantity.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return 0, notASize(text)
	}
	number, unit := parts[1], parts[2]
	if unit != "" && strings.ContainsAny(unit[:1], "kKmMgGtTpP") {
		prefix := strings.ToUpper(unit[:1])
		decimal := strings.Replace(prefix, "K", "k", 1)
		switch rest := strings.ToLower(unit[1:]); {
		case rest == "i" || rest == "ib":
			unit = prefix + "i"
		case unit != decimal && (rest == "" || rest == "b"):
			return 0, errs.Invalid.Errorf("%q is ambiguous: write %s%si for powers of 1024 or %s%s for powers of 1000",
				text, number, prefix, number, decimal)
		}
	}
	parsed, err := resource.ParseQuantity(number + unit)
	if err != nil || unit == "n" || unit == "u" {
		return 0, notASize(text)
	}
	if parsed.CmpInt64(Max) > 0 {
		return 0, errs.Invalid.Errorf("%q is above the limit of %s", text, Format(Max))
	}
	return parsed.Value(), nil
}

func notASize(text string) error {
	return errs.Invalid.Errorf("%q is not a size: write a quantity such as 500Mi, 1.5Gi or 2G", text)
}

// Format prints bytes exactly, as a quantity that can be pasted into a claim.
func Format(bytes int64) string {
	binary := resource.NewQuantity(bytes, resource.BinarySI).String()
	decimal := resource.NewQuantity(bytes, resource.DecimalSI).String()
	if len(decimal) < len(binary) {
		return decimal
	}
	return binary
}

// RoundUp returns the least multiple of granule that is at least bytes.
func RoundUp(bytes, granule int64) int64 { return RoundDown(bytes+granule-1, granule) }

// RoundDown returns the greatest multiple of granule that is at most bytes, and never less than 0.
func RoundDown(bytes, granule int64) int64 { return max(bytes, 0) / granule * granule }

// Range is the sizes that a caller accepts. Zero leaves that end open.
type Range struct{ Required, Limit int64 }

// Validate refuses a range that no size can satisfy.
func (r Range) Validate() error {
	switch {
	case r.Required < 0 || r.Limit < 0:
		return errs.Invalid.Errorf("a size cannot be negative: %d bytes required, %d as the limit", r.Required, r.Limit)
	case r.Limit > 0 && r.Required > r.Limit:
		return errs.Invalid.Errorf("the required size %s is above the limit of %s: raise or drop the limit", Format(r.Required), Format(r.Limit))
	case r.Required > Max:
		return errs.OutOfRange.Errorf("%s is above the largest volume size, %s", Format(r.Required), Format(Max))
	}
	return nil
}

// Holds reports whether bytes is within the range.
func (r Range) Holds(bytes int64) bool {
	return bytes >= r.Required && (r.Limit == 0 || bytes <= r.Limit)
}

// Fit returns the least multiple of granule in the range that is at least floor.
func (r Range) Fit(floor, granule int64) (int64, error) {
	if err := r.Validate(); err != nil {
		return 0, err
	}
	fitted := RoundUp(max(r.Required, floor, 1), granule)
	if !r.Holds(fitted) {
		return 0, errs.OutOfRange.Errorf("the smallest possible size is %s (in steps of %s), which is above the limit of %s: raise or drop the limit",
			Format(fitted), Format(granule), Format(r.Limit))
	}
	return fitted, nil
}

func (r Range) String() string {
	if r.Limit == 0 {
		return "at least " + Format(r.Required)
	}
	return fmt.Sprintf("%s to %s", Format(r.Required), Format(r.Limit))
}
