package volume

import (
	"crypto/sha256"
	"fmt"
	"regexp"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// ID names a volume in the whole cluster. See docs/format.md.
type ID struct {
	// Node routes calls. A node ignores it, so a disk can move to another.
	Node string
	Pool string
	Key  backend.Key
}

var idPattern = regexp.MustCompile(`^v1-([0-9a-f]{16})-([0-9a-zA-Z]{32})-([0-9a-f]{32})$`)

// ParseID fails with errs.NotFound, since text that is no id names no volume.
func ParseID(text string) (ID, error) {
	parts := idPattern.FindStringSubmatch(text)
	if parts == nil {
		return ID{}, errs.NotFound.Errorf("%.128q is not the id of a headroom volume", text)
	}
	return ID{Node: parts[1], Pool: parts[2], Key: backend.Key(parts[3])}, nil
}

func (id ID) String() string { return "v1-" + id.Node + "-" + id.Pool + "-" + string(id.Key) }

// NodeHash returns the Node part of the ids that a node gives out.
func NodeHash(node string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(node))) }

// KeyOf returns the key of the volume with that name.
func KeyOf(name string) backend.Key {
	return backend.Key(fmt.Sprintf("%.16x", sha256.Sum256([]byte(name))))
}
