package loopfile

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const (
	btrfsInfo      = 0x8400941f // BTRFS_IOC_FS_INFO
	btrfsStartSync = 0x80089418 // BTRFS_IOC_START_SYNC
	btrfsWaitSync  = 0x40089416 // BTRFS_IOC_WAIT_SYNC
	noCopyOnWrite  = 0x00800000 // FS_NOCOW_FL

	getAttributes     = 0x801c581f // FS_IOC_FSGETXATTR
	setAttributes     = 0x401c5820 // FS_IOC_FSSETXATTR
	hasCopyExtentSize = 0x00010000 // FS_XFLAG_COWEXTSIZE
)

// host is the filesystem that holds a pool, and what xfs and btrfs do differently.
type host struct {
	// id is the same for every directory on it.
	id         string
	xfs, btrfs bool
}

func hostOf(dir *os.File) (host, error) {
	var (
		stat       unix.Stat_t
		filesystem unix.Statfs_t
	)
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil {
		return host{}, err
	}
	if err := unix.Fstatfs(int(dir.Fd()), &filesystem); err != nil {
		return host{}, err
	}
	h := host{id: fmt.Sprint(stat.Dev), xfs: filesystem.Type == unix.XFS_SUPER_MAGIC, btrfs: filesystem.Type == unix.BTRFS_SUPER_MAGIC}
	if !h.btrfs {
		return h, nil
	}
	// Each subvolume has a device number of its own.
	var info struct {
		_    [2]uint64
		uuid [16]byte
		_    [992]byte
	}
	err := sys.Ioctl(dir, btrfsInfo, &info)
	h.id = fmt.Sprintf("%x", info.uuid)
	return h, err
}

func (h host) sharesBlocks() bool { return h.xfs || h.btrfs }

// copiesOnWrite reports whether each write to the file takes a new block, so that a reservation covers only the first.
func (h host) copiesOnWrite(file *os.File) (bool, error) {
	if !h.btrfs {
		return false, nil
	}
	var flags int32
	err := sys.Ioctl(file, unix.FS_IOC_GETFLAGS, &flags)
	return flags&noCopyOnWrite == 0, err
}

// setCopyOnWrite works only on an empty file.
func (h host) setCopyOnWrite(file *os.File, on bool) error {
	if !h.btrfs {
		return nil
	}
	var flags int32
	if !on {
		flags = noCopyOnWrite
	}
	return sys.Ioctl(file, unix.FS_IOC_SETFLAGS, &flags)
}

// copySingleBlocks keeps xfs from setting 128 KiB aside around each write to a shared block.
func (h host) copySingleBlocks(file *os.File) error {
	if !h.xfs {
		return nil
	}
	var attributes struct {
		flags, extentSize, extents, project, copyExtentSize uint32
		_                                                   [8]byte
	}
	if err := sys.Ioctl(file, getAttributes, &attributes); err != nil {
		return err
	}
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &filesystem); err != nil {
		return err
	}
	attributes.flags |= hasCopyExtentSize
	attributes.copyExtentSize = uint32(max(filesystem.Bsize, 4*size.KiB))
	return sys.Ioctl(file, setAttributes, &attributes)
}

// free gives back the blocks of a file that is about to be removed. Left alone, xfs and btrfs take up to half a minute.
func (h host) free(file *os.File) error {
	var stat unix.Stat_t
	// Another link to it is someone's backup.
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil || stat.Nlink > 1 {
		return err
	}
	if err := file.Truncate(0); err != nil || !h.btrfs {
		return err
	}
	var transaction uint64
	if err := sys.Ioctl(file, btrfsStartSync, &transaction); err != nil {
		return err
	}
	return sys.Ioctl(file, btrfsWaitSync, &transaction)
}
