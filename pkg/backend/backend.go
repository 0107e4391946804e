// Package backend defines a store of block devices of a given size.
package backend

import (
	"context"
	"errors"
	"regexp"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// The on-disk formats. Each thing is written in the oldest that can hold it. See docs/format.md.
const (
	VolumeFormat   = 1
	SnapshotFormat = 2
	NewestFormat   = SnapshotFormat
)

// Key names a volume within its pool: 32 hexadecimal digits.
type Key string

var keyPattern = regexp.MustCompile(`^[0-9a-f]{32}$`)

// Valid reports whether the key is well formed, and so safe in a path or an argument.
func (k Key) Valid() bool { return keyPattern.MatchString(string(k)) }

// Block is the Content of a volume that is handed over raw.
const Block = "block"

// Role tells a pool's other entries from its volumes, which have none.
type Role string

// The roles.
const (
	Snapshot Role = "snapshot"
	// Pending holds a snapshot's point in time until that has been copied out.
	Pending Role = "pending"
)

// Record is what is stored with a volume. Only Claim ever changes.
type Record struct {
	Format int `json:"format"`
	// Content is Block or the name of a filesystem.
	Content string `json:"content"`
	// Name is the name that the volume was created under.
	Name string `json:"name"`
	// Claim is "namespace/name" of the claim that last had it, or of the VolumeSnapshot that it was taken for, if known.
	Claim string `json:"claim,omitempty"`
	Role  Role   `json:"role,omitempty"`
	// Source is the id of the volume or snapshot that it was copied from.
	Source string `json:"source,omitempty"`
	// Granule is the coarsest unit that a copy's size was ever rounded up to.
	Granule int64 `json:"granule,omitempty"`
	// Taken is a snapshot's point in time, in nanoseconds since 1970.
	Taken int64 `json:"taken,omitempty"`
}

// Check refuses a record that this release cannot act on.
func (r Record) Check() error {
	switch {
	case r.Format > NewestFormat:
		return errs.Precondition.Errorf("it has format version %d and this release reads up to %d: upgrade the driver", r.Format, NewestFormat)
	case r.Format < 1 || r.Content == "":
		return errs.Damaged.Errorf("its record is incomplete: restore it as docs/format.md describes")
	}
	return nil
}

// ErrBytesMissing is in the Problem of a volume whose record is there and whose content is not.
var ErrBytesMissing = errors.New("its image is missing")

// Volume is a finished volume or snapshot.
type Volume struct {
	Record
	Key  Key
	Size int64
	// SectorSize is 0 where the pool or its disk decides.
	SectorSize int64
	// Leans says that it was captured by Leaning, and still has its source.
	Leans bool
	// Problem says why the volume cannot be used, if so.
	Problem error
}

// Space is a pool's accounts, in bytes that can be promised to volumes.
type Space struct {
	Total int64
	Free  int64
	// Promised is the sum of the volumes' sizes, and Used what they take on the disk.
	Promised, Used int64
	// Returning is held by deleted volumes and will become free unaided.
	Returning int64
	// Overcommitted says that the promises may exceed the disk. Copies may then write only CopyRoom more bytes.
	Overcommitted bool
	CopyRoom      int64
	// Shortage says why Free is less than the promises alone would leave.
	Shortage string
	// Danger says why writes to the pool's volumes may soon fail, if so.
	Danger string
	// Closed says why the pool can make no new volume, if so. Those that it has may still grow.
	Closed string
}

// CheckCopyRoom fails if a copy of that many more bytes could leave the other volumes with nowhere to write.
func (s Space) CheckCopyRoom(bytes int64) error {
	if !s.Overcommitted || bytes <= s.CopyRoom {
		return nil
	}
	return errs.NoSpace.Errorf("the copy has %s more to write, and its overcommitted pool can really spare only %s: delete something, or add space",
		size.Format(size.RoundUp(bytes, size.MiB)), size.Format(size.RoundDown(s.CopyRoom, size.MiB)))
}

// Capturing is how a pool fixes a point in time of a volume that is being written to.
type Capturing int

// The ways.
const (
	// Copying is no way at all: the caller must hold the writer and copy.
	Copying Capturing = iota
	// Sharing makes an independent volume at once.
	Sharing
	// Leaning makes a temporary one, of the source's size. Until it is deleted, the source cannot be.
	Leaning
)

// LeaningSize returns the space that lets a source of that size overwrite every block under a Leaning capture.
func LeaningSize(bytes, granule int64) int64 { return size.RoundUp(bytes+bytes/1024+size.MiB, granule) }

// Draft is a volume that is not yet visible. Drafts that a crash leaves are removed on open.
type Draft interface {
	// Path is the file or device to fill.
	Path() string
	// Zeroed reports whether every byte of the draft reads as zero.
	Zeroed() bool
	// Sparse reports whether the draft takes space only where it is written.
	Sparse() bool
	// Commit makes the volume durable and then visible.
	Commit(ctx context.Context) error
	// Abandon frees the draft, unless Commit made it visible.
	Abandon(ctx context.Context) error
}

// Backend is one open pool. Calls for different keys may run at once; for one
// key, only Lookup, Attached, Read and Capture may run beside another. Every call can be repeated.
type Backend interface {
	// ID is the pool's UUID: 32 letters and digits.
	ID() string
	// Granule is the unit of size. Callers pass multiples of it.
	Granule() int64
	// ReadsZeros reports whether the blocks that a volume has never written read as zeros.
	ReadsZeros() bool
	// Space answers without running a command or visiting the volumes.
	Space() (Space, error)
	// Refresh rereads whatever others may have changed.
	Refresh(ctx context.Context) error

	List() ([]Volume, error)
	// Has answers from memory, so it answers even while the disk hangs.
	Has(key Key) bool
	// Lookup fails with errs.NotFound only if the pool is sure.
	Lookup(key Key) (Volume, error)

	// Allocate fails if it cannot give a block volume the SectorSize that it names.
	Allocate(ctx context.Context, volume Volume) (Draft, error)
	Capturing() Capturing
	// Capture is Allocate for a draft that starts with the bytes that another volume has at this moment.
	Capture(ctx context.Context, from Key, to Volume) (Draft, error)
	// Read opens a volume or a draft, with the holes marked that the pool knows of.
	Read(ctx context.Context, key Key, use func(blocks.Image) error) error
	// Grow brings the volume, and its device if attached, to at least size. It never shrinks.
	Grow(ctx context.Context, key Key, size int64) error
	// SetClaim changes the Claim in a volume's record, durably.
	SetClaim(ctx context.Context, key Key, claim string) error
	// Delete fails with errs.InUse, touching nothing, if the volume is mounted or open.
	Delete(ctx context.Context, key Key) error

	// Attach returns the volume's device, making it if need be.
	Attach(ctx context.Context, key Key) (sys.Device, error)
	// Attached returns the volume's device, or no device.
	Attached(key Key) (sys.Device, error)
	// Detach gives up whatever an unused volume need not keep.
	Detach(ctx context.Context, key Key) error

	// Close gives up the pool. Attached volumes stay attached.
	Close() error
}

// Missing is the error for a key that the pool does not hold.
func Missing(key Key) error { return errs.NotFound.Errorf("the pool holds no volume %s", key) }
