package loopfile

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

const (
	probeSize  = size.MiB
	probeLabel = "headroom-probe"

	smallSector, largeSector = 512, 4096
)

var probePath = path.Join(volumesDir, "probe")

// traits is what this kernel and the pool's filesystem do with a loop file.
type traits struct {
	// sectorSize is the least in which the filesystem takes direct I/O.
	sectorSize int64
	capturing  backend.Capturing
	// makesHoles says that the kernel passes on the discards of a thick volume.
	makesHoles bool
	// unknown is why the probe could not finish. The rest is then only what is safe to assume.
	unknown error
}

// probe learns the pool's traits, unless they are known, by doing to a scratch file all that is done to an image.
func (p *Pool) probe(ctx context.Context) error {
	p.probing.Lock()
	defer p.probing.Unlock()
	if p.traits.Load().unknown == nil {
		return nil
	}
	found, err := p.tryScratchFile()
	// Stored volumes must stay reachable, and deletable, on a full or read-only disk.
	if errors.Is(err, errs.NoSpace) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) || errors.Is(err, unix.EROFS) {
		slog.WarnContext(ctx, "the pool's filesystem takes no new data", "dir", p.config.Dir, "error", err)
		found, err = traits{sectorSize: largeSector, makesHoles: !p.config.Thin, unknown: err}, nil
	}
	if err != nil {
		return err
	}
	p.traits.Store(&found)
	p.setRefilling(ctx, found.makesHoles)
	return nil
}

func (p *Pool) tryScratchFile() (found traits, err error) {
	file, err := p.root.OpenFile(probePath, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return found, err
	}
	defer func() { err = errors.Join(err, file.Close(), p.root.Remove(probePath)) }()
	if err := p.reserveScratch(file); err != nil {
		return found, err
	}
	if found.sectorSize, err = p.directSectorSize(); err != nil {
		return found, err
	}
	// A killed predecessor may have left its scratch device attached.
	device, err := p.attachFile(file, loop.Config{Label: probeLabel, SectorSize: found.sectorSize})
	if err != nil {
		return found, err
	}
	found.makesHoles, err = p.tryDevice(file, device)
	if err := errors.Join(err, detachScratch(device)); err != nil {
		return found, err
	}
	// After a reflink, each write to the source needs a new block, and no filesystem can set those aside.
	if p.config.Thin {
		found.capturing, err = p.tryReflink(file)
	}
	return found, err
}

// detachScratch does not wait for udev, which may take long to let go on a node that is booting.
func detachScratch(device sys.Device) error {
	err := loop.Detach(device)
	if errors.Is(err, errs.InUse) {
		return loop.Abandon(device.Number)
	}
	return err
}

var errNotThick = errors.New("this filesystem cannot keep a loop file fully allocated: use thin=true, or an LVM pool")

func (p *Pool) reserveScratch(file *os.File) error {
	err := p.extend(file, 0, probeSize)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return errNotThick
	}
	if err != nil || p.config.Thin {
		return err
	}
	// OpenZFS accepts the request and reserves nothing.
	holes, err := hasHoles(file)
	if holes {
		return errNotThick
	}
	return err
}

func hasHoles(file *os.File) (bool, error) {
	info, err := file.Stat()
	return err == nil && allocated(info) < info.Size(), err
}

// writeSector writes one sector with direct I/O, to an offset and from an address that are aligned no better than that.
// Tests replace it, to stand in for filesystems that they do not have.
var writeSector = func(root *os.Root, name string, bytes int) error {
	file, err := root.OpenFile(name, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	pages, err := unix.Mmap(-1, 0, 2*bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(pages[bytes:], int64(bytes))
	return errors.Join(err, unix.Munmap(pages))
}

// directSectorSize tries real I/O. The loop driver asks only the disk, and OpenZFS takes less than its disks do.
func (p *Pool) directSectorSize() (int64, error) {
	err := writeSector(p.root, probePath, smallSector)
	if errors.Is(err, unix.EINVAL) {
		return largeSector, nil
	}
	return smallSector, err
}

// tryDevice writes through a scratch device, and reports whether a thick file can lose blocks through it.
func (p *Pool) tryDevice(file *os.File, device sys.Device) (makesHoles bool, err error) {
	opened, err := os.OpenFile(device.Path, os.O_RDWR, 0)
	if err != nil {
		return false, err
	}
	defer opened.Close()
	_, err = opened.Write(make([]byte, largeSector))
	if err := errors.Join(err, opened.Sync()); err != nil {
		// A device gives the same error for a full disk as for any other cause.
		return false, errs.NoSpace.Errorf("a loop device on it takes no write: %w", err)
	}
	if p.config.Thin {
		return false, nil
	}
	// The file shows whether this was refused. Zeroing is not tried: it obeys the same limit, and its refusal is logged as an error.
	_ = sys.Ioctl(opened, unix.BLKDISCARD, &[2]int64{0, probeSize})
	return hasHoles(file)
}

// tryReflink trusts only the filesystems that hold a file's writers for the whole of a reflink.
func (p *Pool) tryReflink(file *os.File) (backend.Capturing, error) {
	if !p.host.sharesBlocks() {
		return backend.Copying, nil
	}
	fd := int(file.Fd())
	err := sys.Step("try a reflink", func() error {
		return unix.IoctlFileCloneRange(fd, &unix.FileCloneRange{Src_fd: int64(fd), Src_length: uint64(probeSize / 2), Dest_offset: uint64(probeSize / 2)})
	})
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EINVAL) {
		return backend.Copying, nil
	}
	return backend.Sharing, err
}
