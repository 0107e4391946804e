// Package fs makes, inspects, checks, grows and mounts ext4 and xfs.
package fs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

// Type is a kind of filesystem.
type Type interface {
	Name() string
	// Sizes returns the least and the most that a new filesystem can have.
	Sizes() (least, most int64)
	// Make formats a never-used file or device.
	Make(ctx context.Context, target Blank) error

	// OnZeros returns the type for a device whose unwritten blocks read as zeros.
	OnZeros() Type

	// defaults returns the options that come before the user's.
	defaults() Options
	parse(superblock []byte) (Geometry, bool)
	// live returns the geometry of a mounted filesystem.
	live(root *os.File, device sys.Device) (Geometry, error)
	// resize grows a mounted filesystem to the given number of blocks.
	resize(root *os.File, now Geometry, blocks int64) error
	// resume finishes, in a filesystem that has just been mounted, what a power cut left of a growth.
	resume(root *os.File, device sys.Device) error
	// mapsWhileFrozen reports whether the kernel gives the map of free space during a freeze.
	mapsWhileFrozen() bool
	// countFree returns the free bytes by counters that are kept apart from that map, or the damage that makes both worthless.
	countFree(root *os.File, now Geometry, image *os.File) (int64, error)
	// repair makes the repairs that cannot lose data.
	repair(ctx context.Context, device sys.Device) error
}

// Blank is a file or device that holds nothing yet.
type Blank struct {
	Path string
	Size int64
	// Zeroed says that every byte reads as zero, which saves mkfs some writing.
	Zeroed bool
}

// The supported types.
var (
	Ext4 Type = ext4{}
	XFS  Type = xfs{}
)

// Named returns the type with that name, in any letter case.
func Named(name string) (Type, error) {
	for _, t := range []Type{Ext4, XFS} {
		if strings.EqualFold(strings.TrimSpace(name), t.Name()) {
			return t, nil
		}
	}
	return nil, errs.Invalid.Errorf("the filesystem %.40q is not supported: use ext4 or xfs", name)
}

// RequireTools fails if a program that this package runs is missing.
func RequireTools() error {
	for _, tool := range [][2]string{{"mkfs.ext4", "e2fsprogs"}, {"e2fsck", "e2fsprogs"}, {"mkfs.xfs", "xfsprogs"}} {
		if err := sys.RequireTool(tool[0], tool[1]); err != nil {
			return err
		}
	}
	return nil
}

// Geometry is what a superblock says.
type Geometry struct {
	BlockSize, Blocks, GroupBlocks int64
	// MaxBytes is as far as this filesystem may grow.
	MaxBytes int64
	// HasErrors says that the kernel recorded damage.
	HasErrors bool

	// inodePercent is an xfs setting that a growth must pass back unchanged.
	inodePercent uint32
	// options are those that a mounted ext4 has now, one on each line.
	options string
	// quiet says that the journal is closed, as it is in a filesystem that is frozen or read-only.
	quiet bool
}

// Bytes returns the filesystem's size, metadata included.
func (g Geometry) Bytes() int64 { return g.BlockSize * g.Blocks }

// smallestGroup is enough for the metadata of a new group in either filesystem.
const smallestGroup = 3 * size.MiB

// Fills reports whether the filesystem has all that it can use of a device.
// A remainder too small for a new group counts as used.
func (g Geometry) Fills(deviceBytes int64) bool {
	unused := deviceBytes - g.Bytes()
	return unused < g.BlockSize || g.Blocks%g.GroupBlocks == 0 && unused < smallestGroup
}

// Inspect reads the superblock. The size of an xfs that is mounted, or that crashed, may be out of date.
func Inspect(t Type, device sys.Device) (Geometry, error) {
	file, err := os.Open(device.Path)
	if err != nil {
		return Geometry{}, err
	}
	defer file.Close()
	superblock := make([]byte, 2048)
	if _, err := io.ReadFull(file, superblock); err != nil {
		return Geometry{}, errs.Damaged.Errorf("cannot read the superblock (%w): check the disk and the kernel's log", err)
	}
	geometry, ok := parseSuperblock(t, superblock)
	if !ok {
		return Geometry{}, errs.Damaged.Errorf("its %s superblock is not valid, and it will not be formatted again: repair it as docs/recovery.md describes", t.Name())
	}
	return geometry, nil
}

func parseSuperblock(t Type, superblock []byte) (Geometry, bool) {
	g, ok := t.parse(superblock)
	return g, ok && g.BlockSize > 0 && g.BlockSize <= 64*size.KiB && g.GroupBlocks > 0 && g.Blocks > 0 && g.Blocks <= math.MaxInt64/g.BlockSize
}

// Prepare checks an unmounted filesystem, and repairs recorded errors if that is safe.
func Prepare(ctx context.Context, t Type, device sys.Device) error {
	geometry, err := Inspect(t, device)
	if err != nil || !geometry.HasErrors {
		return err
	}
	return t.repair(ctx, device)
}

// Resume is for the first, writable mount of a filesystem. It finishes what a power cut left of a growth.
func Resume(t Type, mount Mount, device sys.Device) error {
	root, err := mount.Root()
	if err != nil {
		return err
	}
	defer root.Close()
	return t.resume(root, device)
}

// ErrFrozen says that a growth would have to wait for a thaw, in a call that nothing can interrupt.
var ErrFrozen = errs.Busy.Errorf("the filesystem is frozen, as by a backup hook: it grows as soon as it is thawed")

// Grow makes a mounted filesystem fill its device, and reads the geometry back.
// root is its open root directory. errs.Precondition and ErrFrozen mean that it cannot grow now.
func Grow(t Type, root *os.File, device sys.Device) error {
	deviceBytes, err := device.Size()
	if err != nil {
		return err
	}
	return growTo(t, root, device, deviceBytes)
}

func growTo(t Type, root *os.File, device sys.Device, deviceBytes int64) error {
	geometry, err := t.live(root, device)
	if err != nil {
		return err
	}
	// An administrator may have extended the device past what is safe.
	want := min(deviceBytes, geometry.MaxBytes)
	if geometry.Fills(want) {
		return nil
	}
	if usage, err := Measure(root); err != nil || usage.ReadOnly || geometry.hasOption(emergencyReadOnly) {
		return cmp.Or(err, errs.Precondition.Errorf("the filesystem is mounted read-only: it grows when it is next staged"))
	}
	// Being quiet is a hint that costs nothing. An xfs can also lack its reserve because it is full.
	if geometry.quiet && errors.Is(reconfigure(root), unix.EBUSY) {
		return ErrFrozen
	}
	if err := t.resize(root, geometry, want/geometry.BlockSize); err != nil {
		return err
	}
	if geometry, err = t.live(root, device); err == nil && !geometry.Fills(want) {
		return fmt.Errorf("the kernel accepted the growth of %s to %s, but it has %s", t.Name(), size.Format(want), size.Format(geometry.Bytes()))
	}
	return err
}
