package fs

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
)

func TestParseOptions(t *testing.T) {
	const context = `context="system_u:object_r:container_file_t:s0:c1,c2"`
	options, err := ParseOptions([]string{"defaults,noatime, commit = 5", context, ""})
	require.NoError(t, err)
	require.Equal(t, Options{"noatime", "commit=5", context}, options)

	_, err = ParseOptions([]string{`context="s3cret`})
	require.ErrorIs(t, err, errs.Invalid)
	require.NotContains(t, err.Error(), "s3cret")
}

func TestOptionsMeanTheSameInAnyOrderOrGrouping(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	want := Options{"ro", "noatime", "nodev", "discard", `context="a,b"`}
	for range 200 {
		var joined string
		for _, i := range random.Perm(len(want)) {
			joined += want[i] + []string{",", " , ", "|"}[random.IntN(3)]
		}
		got, err := ParseOptions(strings.Split(joined, "|"))
		require.NoError(t, err)
		require.True(t, want.Equal(got) && !want.Equal(got[1:]), joined)
	}
	require.False(t, Options{"ro", "rw"}.ReadOnly())
	require.True(t, Options{"rw", "ro"}.ReadOnly())
}

func TestFills(t *testing.T) {
	whole := Geometry{BlockSize: 4096, GroupBlocks: 32768, Blocks: 32768}
	require.True(t, whole.Fills(130*size.MiB))
	require.False(t, whole.Fills(131*size.MiB))
	partial := Geometry{BlockSize: 4096, GroupBlocks: 32768, Blocks: 16384}
	require.True(t, partial.Fills(64*size.MiB))
	require.False(t, partial.Fills(65*size.MiB), "a partial group can take any remainder")
}

func TestNewerMkfsIsHeldToTheOldFeatures(t *testing.T) {
	args := func(mkfs string) string { return strings.Join(xfsFeatureArgs(version.MustParseGeneric(mkfs)), " ") }
	require.NotContains(t, args("5.13.0"), "nrext64")
	require.NotContains(t, args("6.6.0"), "parent")
	require.Contains(t, args("6.18.0"), "-i nrext64=0 -i exchange=0 -n parent=0 -m metadir=0")
}

func FuzzSuperblock(f *testing.F) {
	f.Add([]byte("XFSB\x00\x00\x10\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		superblock := make([]byte, 2048)
		copy(superblock, data)
		copy(superblock[1024:], data)
		for _, kind := range []Type{Ext4, XFS} {
			if geometry, ok := parseSuperblock(kind, superblock); ok {
				require.True(t, geometry.Fills(geometry.Bytes()) && geometry.MaxBytes >= 0 && geometry.Bytes() > 0)
			}
		}
	})
}

func FuzzOptions(f *testing.F) {
	f.Add(`a, b=c,d="e,f"`)
	f.Fuzz(func(t *testing.T, flag string) {
		if options, err := ParseOptions([]string{flag}); err == nil {
			again, err := ParseOptions(options)
			require.NoError(t, err)
			require.Equal(t, options, again)
		}
	})
}
