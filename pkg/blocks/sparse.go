package blocks

import "github.com/headroom-csi/headroom/pkg/size"

// smallestHole is the block of the filesystems under a pool, and the largest sector.
const smallestHole = 4 * size.KiB

// Sparse returns a function that splits each piece into its runs of data and of zeros, and gives those to take.
func Sparse(take func(Piece) error) func(Piece) error {
	return func(piece Piece) error {
		if piece.Bytes == nil {
			return take(piece)
		}
		isZero := func(offset int64) bool { return allZero(piece.Bytes[offset:min(offset+smallestHole, piece.Length)]) }
		for start := int64(0); start < piece.Length; {
			zeros, end := isZero(start), start+smallestHole
			for end < piece.Length && isZero(end) == zeros {
				end += smallestHole
			}
			end = min(end, piece.Length)
			run := Piece{Start: piece.Start + start, Length: end - start}
			if !zeros {
				run.Bytes = piece.Bytes[start:end]
			}
			if err := take(run); err != nil {
				return err
			}
			start = end
		}
		return nil
	}
}
