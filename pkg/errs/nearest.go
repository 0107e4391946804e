package errs

import (
	"path"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// Nearest returns the known name that a mistyped one most resembles.
// A name's prefix, up to its last slash, is not compared.
func Nearest(typed string, known []string) string {
	typed = strings.ToLower(path.Base(typed))
	return slices.MinFunc(known, func(a, b string) int {
		return levenshtein.ComputeDistance(typed, path.Base(a)) - levenshtein.ComputeDistance(typed, path.Base(b))
	})
}
