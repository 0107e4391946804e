package fs

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

type ext4 struct{}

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
	}
	if word(incompatible)&feature64Bit != 0 {
		g.Blocks |= word(blocksHigh) << 32
	}
	mostGroups := math.MaxUint32 / word(inodesPerGroup)
	g.MaxBytes = size.RoundDown(size.Scale(g.GroupBlocks*g.BlockSize, float64(mostGroups)), size.GiB)
	return g, true
}

// live reads the device, whose page cache is where a mounted ext4 keeps its superblock.
func (e ext4) live(_ *os.File, device sys.Device) (Geometry, error) { return Inspect(e, device) }

func (ext4) resize(root *os.File, now Geometry, blocks int64) error {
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
