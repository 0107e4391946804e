package size

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/errs"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]int64{
		"1G": 1e9, "1Gi": GiB, " 1.5Gi\t": 1536 * MiB, "2 GiB": 2 * GiB, "16gi": 16 * GiB, "1k": 1000, "1Ki": KiB,
		"0": 0, "4096": 4096, "1e9": 1e9, ".5Mi": 512 * KiB, "+1Ti": TiB, "0.1Ki": 103, "1Pi": Max,
	} {
		got, err := Parse(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
	for text, phrase := range map[string]string{
		"": "not a size", "-1Gi": "not a size", "1,5Gi": "not a size", "ten": "not a size", "5n": "not a size", "1Gx": "not a size",
		"500m": "500Mi", "1GB": "1Gi", "1g": "ambiguous", "1K": "1k", "2Pi": "limit", "1e99": "limit", "9Ei": "limit", "1e999999999": "not a size",
	} {
		_, err := Parse(text)
		require.ErrorIs(t, err, errs.Invalid, text)
		require.ErrorContains(t, err, phrase, text)
	}
}

func TestParseAmount(t *testing.T) {
	for text, want := range map[string]int64{"25%": 250 * MiB, "12.5 %": 125 * MiB, "0%": 0, "0": 0, "1Gi": GiB} {
		amount, err := ParseAmount(text)
		require.NoError(t, err, text)
		require.Equal(t, want, amount.Of(1000*MiB), text)
	}
	for _, text := range []string{"%", "100%", "-1%", "NaN%", "25", "0.25", "a"} {
		_, err := ParseAmount(text)
		require.ErrorIs(t, err, errs.Invalid, text)
	}
}

// anySize spreads its results over every magnitude.
func anySize(random *rand.Rand) int64 {
	return min(random.Int64N(1<<random.IntN(51)+1)<<random.IntN(12), Max)
}

func TestFormatParsesBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 20000 {
		bytes := anySize(random)
		got, err := Parse(Format(bytes))
		require.NoError(t, err)
		require.Equal(t, bytes, got)
	}
	require.Equal(t, []string{"1G", "1Gi", "1000Mi"}, []string{Format(1e9), Format(GiB), Format(1000 * MiB)})
}

func TestFitIsTheLeastThatHolds(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	for range 20000 {
		r, floor, granule := Range{anySize(random), anySize(random) * random.Int64N(2)}, anySize(random), KiB<<random.IntN(20)
		least := max(r.Required, floor, 1)
		fitted, err := r.Fit(floor, granule)
		if err != nil {
			require.Less(t, r.Limit/granule*granule, least, "%v refused a possible size", r)
			require.NotZero(t, r.Limit)
			continue
		}
		require.True(t, r.Holds(fitted) && fitted%granule == 0 && fitted >= least && fitted-granule < least, "%v gave %d", r, fitted)
	}
}

func TestBadRanges(t *testing.T) {
	for r, kind := range map[Range]errs.Kind{
		{-1, 0}: errs.Invalid, {0, -1}: errs.Invalid, {2, 1}: errs.Invalid, {math.MaxInt64, 0}: errs.OutOfRange, {1, 1}: errs.OutOfRange,
	} {
		_, err := r.Fit(0, MiB)
		require.ErrorIs(t, err, kind)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("1.5 GiB")
	f.Add("25%")
	f.Fuzz(func(t *testing.T, text string) {
		if amount, err := ParseAmount(text); err == nil {
			require.True(t, amount.Of(GiB) >= 0 && amount.Of(GiB) <= Max)
		}
	})
}
