package volume

import (
	"crypto/sha256"
	"fmt"
	"regexp"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// ID names a volume or a snapshot in the whole cluster. See docs/format.md.
type ID struct {
	// Node routes calls. A node ignores it, so a disk can move to another.
	Node     string
	Pool     string
	Key      backend.Key
	Snapshot bool
}

var idPattern = regexp.MustCompile(`^([vs])1-([0-9a-f]{16})-([0-9a-zA-Z]{32})-([0-9a-f]{32})$`)

// ParseAnyID reads the id of a volume or of a snapshot. It fails with errs.NotFound, since text that is no id names neither.
func ParseAnyID(text string) (ID, error) {
	parts := idPattern.FindStringSubmatch(text)
	if parts == nil {
		return ID{}, errs.NotFound.Errorf("%.128q is not the id of a headroom volume or snapshot", text)
	}
	return ID{Node: parts[2], Pool: parts[3], Key: backend.Key(parts[4]), Snapshot: parts[1] == "s"}, nil
}

func parseID(text string, snapshot bool) (ID, error) {
	if id, err := ParseAnyID(text); err == nil && id.Snapshot == snapshot {
		return id, nil
	}
	return ID{}, errs.NotFound.Errorf("%.128q is not the id of a headroom %s", text, ID{Snapshot: snapshot}.Kind())
}

// ParseID is ParseAnyID for volumes only.
func ParseID(text string) (ID, error) { return parseID(text, false) }

// ParseSnapshotID is ParseAnyID for snapshots only.
func ParseSnapshotID(text string) (ID, error) { return parseID(text, true) }

// Kind returns "volume" or "snapshot".
func (id ID) Kind() string {
	if id.Snapshot {
		return "snapshot"
	}
	return "volume"
}

func (id ID) String() string {
	return id.Kind()[:1] + "1-" + id.Node + "-" + id.Pool + "-" + string(id.Key)
}

// SameOnDisk reports whether two texts are equal, or are ids that differ only in their node.
func SameOnDisk(a, b string) bool {
	first, err := ParseAnyID(a)
	second, _ := ParseAnyID(b)
	second.Node = first.Node
	return a == b || err == nil && first == second
}

// NodeHash returns the Node part of the ids that a node gives out.
func NodeHash(node string) string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(node))) }

// KeyOf returns the key of the volume with that name.
func KeyOf(name string) backend.Key {
	return backend.Key(fmt.Sprintf("%.16x", sha256.Sum256([]byte(name))))
}

// SnapshotKeyOf returns the key of the snapshot with that name. It is the other half of the hash, so a volume may have the same name.
func SnapshotKeyOf(name string) backend.Key {
	sum := sha256.Sum256([]byte(name))
	return backend.Key(fmt.Sprintf("%x", sum[16:]))
}
