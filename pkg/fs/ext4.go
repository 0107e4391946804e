package fs

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

type ext4 struct {
	// onZeros says that new inode tables need no zeroing.
	onZeros bool
}

// ext4Features is the whole list, so that neither mke2fs.conf nor a newer mkfs adds one that
// Linux 5.10 lacks. With meta_bg from the start, no growth ever has to convert the layout.
const ext4Features = "none,has_journal,ext_attr,dir_index,filetype,meta_bg,extent,64bit,flex_bg," +
	"sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"

const (
	ext4ResizeFS = 0x40086610 // EXT4_IOC_RESIZE_FS

	ext4GroupBytes    = 128 * size.MiB
	ext4BytesPerInode = 16 * size.KiB
)

func (ext4) Name() string { return "ext4" }

func (ext4) OnZeros() Type { return ext4{onZeros: true} }

// The kernel zeroes inode tables in the background. That takes 1.6% of a volume from a thin pool,
// and on a device that refuses discards it logs an error for each table.
const (
	noZeroing = "noinit_itable"
	// slowZeroing makes the pause between two tables last for days.
	slowZeroing = "init_itable=1000000000"
	// emergencyReadOnly is how Linux 6.15 and later show that errors have ended all writing.
	emergencyReadOnly = "emergency_ro"
)

func (e ext4) defaults() Options {
	if e.onZeros {
		return Options{noZeroing}
	}
	return nil
}

func (g Geometry) hasOption(option string) bool {
	return slices.Contains(strings.Fields(g.options), option)
}

// Sizes ends below 64 TiB, where one inode for each 16 KiB overflows the inode count.
func (ext4) Sizes() (least, most int64) { return 16 * size.MiB, 63 * size.TiB }

func (ext4) Make(ctx context.Context, target Blank) error {
	extended := "nodiscard,lazy_itable_init=1"
	if target.Zeroed {
		extended += ",lazy_journal_init=1"
	}
	// Every later group copies the first one's inode count, so count as if each group were whole.
	inodes := size.RoundUp(target.Size-smallestGroup+1, ext4GroupBytes) / ext4BytesPerInode
	args := []string{"-q", "-F", "-T", "default", "-b", "4096", "-N", fmt.Sprint(inodes), "-I", "256", "-m", "0", "-O", ext4Features, "-E", extended}
	// The journal keeps its first size, so a small volume gets a larger one than usual.
	if target.Size < 16*size.GiB {
		args = append(args, "-J", fmt.Sprint("size=", min(max(target.Size/16/size.MiB, 4), 64)))
	}
	return sys.Command{Name: "mkfs.ext4", Args: append(args, target.Path)}.Run(ctx)
}

func (ext4) parse(data []byte) (Geometry, bool) {
	const (
		blocksLow, logBlockSize, blocksPerGroup, inodesPerGroup = 0x04, 0x18, 0x20, 0x28
		magic, state, incompatible, blocksHigh                  = 0x38, 0x3a, 0x60, 0x150
		stateErrors, feature64Bit                               = 0x2, 0x80
		compatible, featureJournal, featureJournalOpen          = 0x5c, 0x4, 0x4
	)
	superblock := data[1024:]
	word := func(offset int) int64 { return int64(binary.LittleEndian.Uint32(superblock[offset:])) }
	if uint16(word(magic)) != 0xef53 || word(logBlockSize) > 6 || word(inodesPerGroup) == 0 {
		return Geometry{}, false
	}
	g := Geometry{
		BlockSize:   1024 << word(logBlockSize),
		Blocks:      word(blocksLow),
		GroupBlocks: word(blocksPerGroup),
		HasErrors:   word(state)&stateErrors != 0,
		quiet:       word(compatible)&featureJournal != 0 && word(incompatible)&featureJournalOpen == 0,
	}
	if word(incompatible)&feature64Bit != 0 {
		g.Blocks |= word(blocksHigh) << 32
	}
	mostGroups := math.MaxUint32 / word(inodesPerGroup)
	g.MaxBytes = size.RoundDown(size.Scale(g.GroupBlocks*g.BlockSize, float64(mostGroups)), size.GiB)
	return g, true
}

// live reads the device, whose page cache is where a mounted ext4 keeps its superblock.
func (e ext4) live(_ *os.File, device sys.Device) (Geometry, error) {
	geometry, err := Inspect(e, device)
	if err != nil {
		return geometry, err
	}
	options, err := os.ReadFile(filepath.Join("/proc/fs/ext4", filepath.Base(device.Path), "options"))
	geometry.options = string(options)
	return geometry, err
}

func (ext4) resize(root *os.File, now Geometry, blocks int64) error {
	// With no zeroing in the background, the growth itself would write every new table.
	if now.hasOption(noZeroing) || now.hasOption(slowZeroing) {
		err := reconfigure(root, slowZeroing)
		if errors.Is(err, unix.EBUSY) {
			return ErrFrozen
		}
		if err != nil {
			return err
		}
		// If this fails, one table is zeroed, and the next growth or mount sets it right.
		defer func() { _ = reconfigure(root, noZeroing) }()
	}
	err := sys.Step("grow ext4", func() error { return sys.Ioctl(root, ext4ResizeFS, &blocks) })
	switch {
	case errors.Is(err, unix.EPERM) && !sys.HasCapability(unix.CAP_SYS_RESOURCE):
		return errs.Precondition.Errorf("growing ext4 takes CAP_SYS_RESOURCE, which the driver lacks: grant it, or use xfs")
	case errors.Is(err, unix.EPERM) && now.HasErrors:
		return errs.Precondition.Errorf("ext4 has recorded errors and cannot grow while mounted: stop its pods, and it is checked and grown at the next mount")
	}
	return err
}

// resume has nothing to do: the journal leaves ext4 clean at some size, and Grow goes on from there.
func (ext4) resume(*os.File, sys.Device) error { return nil }

func (ext4) mapsWhileFrozen() bool { return true }

// countFree asks statfs, from which the kernel takes each group whose bitmap it has found to be wrong.
func (ext4) countFree(root *os.File, now Geometry, _ *os.File) (int64, error) {
	var stat unix.Statfs_t
	err := unix.Fstatfs(int(root.Fd()), &stat)
	return int64(stat.Bfree) * now.BlockSize, err
}

func (ext4) repair(ctx context.Context, device sys.Device) error {
	const corrected = 1 | 2
	err := sys.Command{Name: "e2fsck", Args: []string{"-p", device.Path}}.Run(ctx)
	if exit := (*sys.ExitError)(nil); errors.As(err, &exit) {
		if exit.Code&^corrected == 0 {
			return nil
		}
		return errs.Damaged.Errorf("ext4 has errors whose repair could lose data: mount it with the option ro to copy data off, then repair it as docs/recovery.md describes (%w)", err)
	}
	return err
}
