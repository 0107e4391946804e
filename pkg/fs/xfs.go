package fs

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

type xfs struct{}

const (
	xfsGetGeometry = 0x8100587e // XFS_IOC_FSGEOMETRY
	xfsGetReserve  = 0x80105873 // XFS_IOC_GET_RESBLKS
	xfsGetGroup    = 0xc080583d // XFS_IOC_AG_GEOMETRY
	xfsGrowData    = 0x4010586e // XFS_IOC_FSGROWFSDATA

	// xfsMostGroups bounds growth, since mounting takes time and memory for each allocation group.
	xfsMostGroups = 65536
	// xfsSmallestGroup is the least that mkfs accepts for the second group, which it insists on.
	xfsSmallestGroup = 16 * size.MiB
	// xfsRoomyGroup is large enough that more groups, which allocate in parallel, are worth more than larger ones.
	xfsRoomyGroup = 16 * size.GiB
)

func (xfs) Name() string { return "xfs" }

func (x xfs) OnZeros() Type { return x }

// A restored or cloned volume has its source's UUID, which xfs would refuse to mount twice.
func (xfs) defaults() Options { return Options{"nouuid"} }

func (xfs) Sizes() (least, most int64) { return 300 * size.MiB, size.Max }

// xfsFeatureArgs pins the features to those of Linux 5.10. mkfs refuses an option newer than itself.
func xfsFeatureArgs(mkfs *version.Version) []string {
	args := []string{"-m", "crc=1,finobt=1,reflink=1,rmapbt=0,bigtime=1,inobtcount=1"}
	for _, later := range []struct{ since, section, option string }{
		{"5.19", "-i", "nrext64=0"}, {"6.10", "-i", "exchange=0"}, {"6.10", "-n", "parent=0"}, {"6.13", "-m", "metadir=0"},
	} {
		if mkfs.AtLeast(version.MustParseGeneric(later.since)) {
			args = append(args, later.section, later.option)
		}
	}
	return args
}

var knownMkfsVersion atomic.Pointer[version.Version]

func mkfsXFSVersion(ctx context.Context) (*version.Version, error) {
	if known := knownMkfsVersion.Load(); known != nil {
		return known, nil
	}
	output, err := sys.Command{Name: "mkfs.xfs", Args: []string{"-V"}}.Output(ctx)
	if err != nil {
		return nil, err
	}
	found, err := version.ParseGeneric(strings.TrimPrefix(strings.TrimSpace(string(output)), "mkfs.xfs version "))
	knownMkfsVersion.Store(found)
	return found, err
}

func (xfs) Make(ctx context.Context, target Blank) error {
	mkfs, err := mkfsXFSVersion(ctx)
	if err != nil {
		return err
	}
	// 4 KiB sectors mount on any device, so the image can move between pools.
	args := append(xfsFeatureArgs(mkfs), "-q", "-f", "-K", "-b", "size=4096", "-s", "size=4096")
	// Growth adds groups of the first size, so a small volume gets the largest that it can.
	// A disk's stripe hints would move that size, and soon go stale under LVM anyway.
	if target.Size < 4*xfsRoomyGroup {
		groupSize := min(target.Size-xfsSmallestGroup, xfsRoomyGroup)
		args = append(args, "-d", fmt.Sprint("noalign,agsize=", groupSize), "-l", "agnum=0")
	}
	return sys.Command{Name: "mkfs.xfs", Args: append(args, target.Path)}.Run(ctx)
}

func xfsGeometry(blockSize, groupBlocks uint32, blocks uint64) Geometry {
	g := Geometry{BlockSize: int64(blockSize), GroupBlocks: int64(groupBlocks), Blocks: int64(blocks)}
	g.MaxBytes = size.Scale(g.BlockSize*g.GroupBlocks, xfsMostGroups)
	return g
}

func (xfs) parse(superblock []byte) (Geometry, bool) {
	const blockSize, blocks, groupBlocks = 4, 8, 84
	order := binary.BigEndian
	geometry := xfsGeometry(order.Uint32(superblock[blockSize:]), order.Uint32(superblock[groupBlocks:]), order.Uint64(superblock[blocks:]))
	return geometry, string(superblock[:4]) == "XFSB"
}

func (xfs) live(root *os.File, _ sys.Device) (Geometry, error) {
	var reply struct {
		blockSize, _, groupBlocks, _, _, _, _, inodePercent uint32
		blocks                                              uint64
		_                                                   [72]byte
		sick                                                uint32
		_                                                   [140]byte
	}
	if err := sys.Ioctl(root, xfsGetGeometry, &reply); err != nil {
		return Geometry{}, fmt.Errorf("read the xfs geometry: %w", err)
	}
	geometry := xfsGeometry(reply.blockSize, reply.groupBlocks, reply.blocks)
	geometry.inodePercent, geometry.HasErrors = reply.inodePercent, reply.sick != 0
	// xfs gives up its reserve of blocks for the length of a freeze, and shows that in no other way.
	var reserve struct{ blocks, _ uint64 }
	if err := sys.Ioctl(root, xfsGetReserve, &reserve); err != nil {
		return Geometry{}, fmt.Errorf("read the xfs reserve: %w", err)
	}
	geometry.quiet = reserve.blocks == 0
	return geometry, nil
}

func (xfs) resize(root *os.File, now Geometry, blocks int64) error {
	request := struct {
		blocks          int64
		inodePercent, _ uint32
	}{blocks: blocks, inodePercent: now.inodePercent}
	return sys.Step("grow xfs", func() error { return sys.Ioctl(root, xfsGrowData, &request) })
}

// resume grows by nothing, which rewrites the secondary superblocks. A growth writes them last and
// outside the log, and xfs_repair would refuse stale ones, or believe them over the primary.
func (x xfs) resume(root *os.File, device sys.Device) error {
	now, err := x.live(root, device)
	if err != nil {
		return err
	}
	return x.resize(root, now, now.Blocks)
}

func (xfs) mapsWhileFrozen() bool {
	var system unix.Utsname
	_ = unix.Uname(&system)
	kernel, err := version.ParseGeneric(unix.ByteSliceToString(system.Release[:]))
	return err == nil && kernel.AtLeast(version.MajorMinor(6, 1))
}

// countFree reads the header of each allocation group from the disk, since what the kernel reports is less its reserves.
func (xfs) countFree(root *os.File, now Geometry, image *os.File) (free int64, err error) {
	const sectorSize, freeBlocks, longestHeader = 102, 52, 8 * size.KiB
	err = blocks.WithBuffer(func(buffer []byte) error {
		header, sector := buffer[:longestHeader], 0
		for number := int64(0); number*now.GroupBlocks < now.Blocks; number++ {
			group := struct {
				number uint32
				_      [4]uint32
				sick   uint32
				_      [104]byte
			}{number: uint32(number)}
			if err := sys.Ioctl(root, xfsGetGroup, &group); err != nil {
				return fmt.Errorf("read the geometry of allocation group %d: %w", number, err)
			}
			if _, err := image.ReadAt(header, number*now.GroupBlocks*now.BlockSize); err != nil {
				return err
			}
			if number == 0 {
				sector = min(int(binary.BigEndian.Uint16(header[sectorSize:])), len(header)/2)
			}
			if group.sick != 0 || !bytes.HasPrefix(header[sector:], []byte("XAGF")) {
				return fmt.Errorf("allocation group %d is damaged", number)
			}
			free += int64(binary.BigEndian.Uint32(header[sector+freeBlocks:])) * now.BlockSize
		}
		return nil
	})
	return free, err
}

// repair has nothing to do: xfs replays its log at mount, and xfs_repair can drop data.
func (xfs) repair(context.Context, sys.Device) error { return nil }
