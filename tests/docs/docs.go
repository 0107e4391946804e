// Package docs lets tests run the commands in the manual.
package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var fenced = regexp.MustCompile("(?ms)^```(?:sh|yaml)\n(.*?)^```$")

// Block returns the one shell or YAML block of a page that holds a phrase. The test must be two levels below the checkout.
func Block(t testing.TB, page, phrase string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("..", "..", page))
	require.NoError(t, err)
	var found []string
	for _, match := range fenced.FindAllStringSubmatch(string(text), -1) {
		if strings.Contains(match[1], phrase) {
			found = append(found, match[1])
		}
	}
	require.Len(t, found, 1, "blocks of %s with %q", page, phrase)
	return found[0]
}
