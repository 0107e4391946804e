// Package blocks copies those blocks of a file or a device that matter.
package blocks

import (
	"iter"
	"slices"

	"github.com/headroom-csi/headroom/pkg/size"
)

// State is what a copy must do about some blocks.
type State byte

// The states.
const (
	// Data must be read.
	Data State = iota
	// Hole was never written, and must read as zeros.
	Hole
	// Unused is free in the filesystem, and may hold anything.
	Unused
)

const (
	smallestCell = 64 * size.KiB
	// mostCells bounds a map's memory, however large or fragmented the volume is.
	mostCells = 1 << 21
)

// Map holds the state of every block. In doubt, a block is Data.
type Map struct {
	size, cell int64
	cells      []State
}

// NewMap returns a map in which everything is Data.
func NewMap(bytes int64) *Map {
	cell := max(smallestCell, size.RoundUp(bytes/mostCells, smallestCell))
	return &Map{size: bytes, cell: cell, cells: make([]State, size.RoundUp(bytes, cell)/cell)}
}

// Size returns the bytes that the map covers.
func (m *Map) Size() int64 { return m.size }

// Clone returns a map that can be changed without changing this one.
func (m *Map) Clone() *Map { return &Map{size: m.size, cell: m.cell, cells: slices.Clone(m.cells)} }

// Mark sets the state of a range. Data spreads to every cell that it touches; the others take whole cells only.
func (m *Map) Mark(start, length int64, state State) {
	first, last := size.RoundUp(start, m.cell), size.RoundDown(start+length, m.cell)
	if state == Data {
		first = size.RoundDown(start, m.cell)
	}
	if state == Data || start+length >= m.size {
		last = size.RoundUp(min(start+length, m.size), m.cell)
	}
	for i := first / m.cell; i < last/m.cell; i++ {
		m.cells[i] = state
	}
}

// DataBytes returns how much a copy must read.
func (m *Map) DataBytes() (bytes int64) {
	for piece := range m.pieces() {
		if !piece.Hole {
			bytes += piece.Length
		}
	}
	return bytes
}

// run is a stretch of blocks that have one state.
type run struct {
	start, end int64
	state      State
}

func (m *Map) runs() iter.Seq[run] {
	return func(yield func(run) bool) {
		for first, last := 0, 0; first < len(m.cells); first = last {
			state := m.cells[first]
			for last < len(m.cells) && m.cells[last] == state {
				last++
			}
			if !yield(run{int64(first) * m.cell, min(int64(last)*m.cell, m.size), state}) {
				return
			}
		}
	}
}

// Unused yields the start and the length of each stretch that is Unused.
func (m *Map) Unused() iter.Seq2[int64, int64] {
	return func(yield func(start, length int64) bool) {
		for r := range m.runs() {
			if r.state == Unused && !yield(r.start, r.end-r.start) {
				return
			}
		}
	}
}

// pieces yields all that is not Unused, in order, without its bytes.
func (m *Map) pieces() iter.Seq[Piece] {
	return func(yield func(Piece) bool) {
		for r := range m.runs() {
			step := LargestPiece
			if r.state == Hole {
				step = largestHole
			}
			for start := r.start; r.state != Unused && start < r.end; start += step {
				if !yield(Piece{Start: start, Length: min(step, r.end-start), Hole: r.state == Hole}) {
					return
				}
			}
		}
	}
}
