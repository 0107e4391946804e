package loopfile

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

const (
	probeSize  = size.MiB
	probeLabel = "headroom-probe"
)

var probePath = path.Join(volumesDir, "probe")

// probe tries a scratch loop device, to choose the sector size of new volumes, to learn
// whether there are reflinks, and to see that this kernel and filesystem keep a thick file allocated.
func (p *Pool) probe() error {
	p.sectorSize = 4096
	err := p.withScratchDevice(func(file *os.File, device sys.Device) error {
		if direct, _ := device.Attribute("loop/dio"); direct == "1" {
			p.sectorSize = 512
		}
		if !p.config.Thin {
			if err := checkStaysAllocated(file, device); err != nil {
				return err
			}
		}
		if reflinks(file) {
			p.capturing = backend.Sharing
		}
		return nil
	})
	// Stored volumes must stay reachable, and deletable, on a full or read-only disk.
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EROFS) {
		slog.Warn("the pool's filesystem takes no new data", "dir", p.config.Dir, "error", err)
		return nil
	}
	return err
}

func (p *Pool) withScratchDevice(use func(*os.File, sys.Device) error) (err error) {
	file, err := p.root.OpenFile(probePath, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close(), p.root.Remove(probePath)) }()
	if err := p.extend(file, 0, probeSize); errors.Is(err, unix.EOPNOTSUPP) {
		return errNotThick
	} else if err != nil {
		return err
	}
	// A killed predecessor may have left its scratch device attached.
	device, err := p.attachFile(file, loop.Config{Label: probeLabel, SectorSize: 512})
	if err != nil {
		return err
	}
	return errors.Join(use(file, device), loop.Detach(device))
}

// reflinks trusts only the filesystems that hold a file's writers for the whole of a reflink.
func reflinks(file *os.File) bool {
	var host unix.Statfs_t
	fd := int(file.Fd())
	return unix.Fstatfs(fd, &host) == nil && (host.Type == unix.XFS_SUPER_MAGIC || host.Type == unix.BTRFS_SUPER_MAGIC) &&
		unix.IoctlFileCloneRange(fd, &unix.FileCloneRange{Src_fd: int64(fd), Src_length: uint64(probeSize / 2), Dest_offset: uint64(probeSize / 2)}) == nil
}

var errNotThick = errors.New("this kernel or filesystem cannot keep a loop file fully allocated: use thin=true, or an LVM pool")

func checkStaysAllocated(file *os.File, device sys.Device) error {
	opened, err := os.OpenFile(device.Path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	// Both ways to make a hole are meant to be refused; the file shows whether they were.
	_ = sys.Ioctl(opened, unix.BLKDISCARD, &[2]int64{0, probeSize})
	_ = unix.Fallocate(int(opened.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, probeSize)
	if err := opened.Close(); err != nil {
		return err
	}
	info, err := file.Stat()
	if err != nil {
		return fmt.Errorf("inspect the scratch file: %w", err)
	}
	if allocated(info) < probeSize {
		return errNotThick
	}
	return nil
}
