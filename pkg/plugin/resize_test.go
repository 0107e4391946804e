package plugin

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/size"
)

func TestWish(t *testing.T) {
	for text, want := range map[string]string{"20Gi": "20Gi", " 1.5gib": "1536Mi", "+5Gi": "6Gi", "+ 1G": "2073741824", "+50%": "1536Mi", "+100%": "2Gi", "+0.01%": "1025Mi"} {
		w, err := parseWish(text)
		require.NoError(t, err, text)
		require.Equal(t, want, size.Format(w.from(size.GiB)), text)
	}
	for text, phrase := range map[string]string{"50%": "write +50%", "20": "add a unit", "+5": "ambiguous", "-5Gi": "not a size", "+0%": "under 1Mi", "": "not a size"} {
		_, err := parseWish(text)
		require.ErrorContains(t, err, phrase, text)
	}
}

func TestTextFromTheClusterStaysText(t *testing.T) {
	require.Equal(t, "a [2J b c", plain("a\x1b[2J\nb\tc"))
	require.Equal(t, []string{"0", "1Ki", "1.5Gi", "954Mi"}, []string{repair.Rough(0), repair.Rough(1024), repair.Rough(1536 * size.MiB), repair.Rough(1e9)})
}
