package blocks

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
)

// Whatever is marked, a sector is left out or zeroed only if its own last mark says so.
func TestMapNeverDropsData(t *testing.T) {
	const sector = 4096
	random := rand.New(rand.NewPCG(6, 1))
	for range 300 {
		truth := make([]State, 1+random.IntN(2000))
		m := NewMap(int64(len(truth)) * sector)
		for _, state := range []State{Hole, Hole, Data, Data, Unused, Unused} {
			first := random.IntN(len(truth))
			count := random.IntN(len(truth) + 50)
			m.Mark(int64(first)*sector, int64(count)*sector, state)
			for i := first; i < min(first+count, len(truth)); i++ {
				truth[i] = state
			}
		}
		planned, end := bytes.Repeat([]byte{byte(Unused)}, len(truth)), int64(0)
		for piece := range m.pieces() {
			require.GreaterOrEqual(t, piece.Start, end)
			end = piece.Start + piece.Length
			for i := piece.Start / sector; i < end/sector; i++ {
				planned[i] = byte(map[bool]State{true: Hole}[piece.Hole])
			}
		}
		for i, state := range truth {
			if State(planned[i]) > state {
				t.Fatalf("sector %d is %d and is planned as %d", i, state, planned[i])
			}
		}
	}
}

func TestMapOfTheLargestVolumeIsSmall(t *testing.T) {
	m := NewMap(size.Max)
	require.LessOrEqual(t, len(m.cells), 2*mostCells)
	m.Mark(0, size.Max, Unused)
	m.Mark(size.Max-1, 1, Data)
	require.Equal(t, m.cell, m.DataBytes())
}

func TestCopyOverOldBytesIsExact(t *testing.T) {
	const length = 24 * size.MiB
	random, dir := rand.NewChaCha8([32]byte{6}), t.TempDir()
	source, err := os.Create(filepath.Join(dir, "source"))
	require.NoError(t, err)
	want := make([]byte, length)
	for _, written := range [][2]int64{{0, 1}, {3*size.MiB - 7, 2 * size.MiB}, {length - 1, 1}} {
		part := want[written[0]:][:written[1]]
		_, _ = random.Read(part)
		_, err := source.WriteAt(part, written[0])
		require.NoError(t, err)
	}
	_, err = source.WriteAt(make([]byte, 4*size.MiB), 10*size.MiB)
	require.NoError(t, err)
	image := NewImage(source, length)
	require.NoError(t, image.MarkHoles())
	require.Less(t, image.DataBytes(), length/2)

	path := filepath.Join(dir, "copy")
	require.NoError(t, os.WriteFile(path, bytes.Repeat([]byte{1}, int(length)), 0o600))
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	sink, err := NewSink(file, false)
	require.NoError(t, err)
	require.NoError(t, image.Each(t.Context(), sink.Take))
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got))
}

func TestSparseKeepsEveryByteAndWritesNoBlockOfZeros(t *testing.T) {
	random := rand.New(rand.NewPCG(14, 1))
	for range 300 {
		want := make([]byte, 1+random.Int64N(20*smallestHole))
		used := map[int64]bool{}
		for range random.IntN(12) {
			at := random.IntN(len(want))
			want[at], used[int64(at)/smallestHole] = 1, true
		}
		const start = 3 * smallestHole
		var got []byte
		require.NoError(t, Sparse(func(run Piece) error {
			require.EqualValues(t, start+int64(len(got)), run.Start)
			for at := run.Start; at < run.Start+run.Length; at += smallestHole {
				require.Equal(t, used[(at-start)/smallestHole], run.Bytes != nil)
			}
			got = append(append(got, run.Bytes...), make([]byte, run.Length-int64(len(run.Bytes)))...)
			return nil
		})(Piece{Start: start, Length: int64(len(want)), Bytes: want}))
		require.True(t, bytes.Equal(want, got))
	}
}
