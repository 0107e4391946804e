package lvm

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/backend"
)

func requireTagsHold(t *testing.T, text string) {
	t.Helper()
	record := backend.Record{Format: 1, Content: "xfs", Name: text, Claim: text}
	tags := encodeTags(record)
	for _, tag := range tags {
		require.Regexp(t, `^[A-Za-z0-9_+./=#-]+$`, tag)
	}
	got, ours := decodeTags(strings.Join(append(tags, "someone-elses"), ","))
	require.True(t, ours)
	require.Equal(t, record, got)
}

func TestTagsHoldAnyText(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	for range 2000 {
		text := make([]byte, random.IntN(40))
		for i := range text {
			text[i] = byte(random.IntN(256))
		}
		requireTagsHold(t, string(text))
	}
	require.Contains(t, encodeTags(backend.Record{Claim: "shop/data-0"}), "headroom-csi.io/claim=shop/data-0")
	_, ours := decodeTags("headroom,other")
	require.False(t, ours)
}

func FuzzTags(f *testing.F) {
	f.Add("a%2F#,~")
	f.Fuzz(requireTagsHold)
}

func TestThinShortage(t *testing.T) {
	for _, c := range []struct {
		status        string
		overcommitted bool
		want          string
	}{
		{"1 10/100 89/100 - rw discard_passdown", true, "^$"},
		{"1 10/100 100/100 - rw discard_passdown", false, "^$"},
		{"1 10/100 90/100 - rw discard_passdown", true, "data is 90% full"},
		{"1 10/100 100/100 - out_of_data_space", false, "data is 100% full"},
		{"1 90/100 1/100 - rw discard_passdown", false, "metadata is 90% full"},
		{"1 10/100 1/100 - ro", false, "read-only"},
		{"Fail", false, "failed"},
	} {
		_, shortage := readThinStatus(c.status, c.overcommitted)
		require.Regexp(t, c.want, shortage, c.status)
	}
}
