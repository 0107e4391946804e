package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys/loop"
)

const scratchSize = 4 * size.TiB

// Interruptible returns a context that ends on the signals that end a test run.
func Interruptible() (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP, syscall.SIGPIPE)
}

// supervise runs this binary again for each pass, and cleans up however that ends.
func supervise(programs []Program) (err error) {
	ctx, stop := Interruptible()
	defer stop()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// Not the default temporary directory, which is often memory.
	shared, err := os.MkdirTemp("/var/tmp", "headroom-lab-")
	if err != nil {
		return err
	}
	can := ProbeHost()
	defer func() {
		if can != 0 {
			err = errors.Join(err, Release(shared))
		}
		err = errors.Join(err, os.RemoveAll(shared))
	}()
	for _, program := range programs {
		if err := program.Build(ctx, filepath.Join(shared, program.Name)); err != nil {
			return err
		}
	}

	job := Job{Args: append([]string{self}, os.Args[1:]...), Env: append(os.Environ(), fmt.Sprint(hostCanVariable, "=", int(can)), "PATH="+ToolPath())}
	if job.Dir, err = os.Getwd(); err != nil {
		return err
	}
	hostErr := runOnHost(ctx, job, shared, can)
	left := readList(shared, leftList)
	if len(left) == 0 || ctx.Err() != nil {
		return hostErr
	}
	fmt.Printf("lab: this host cannot run %d of the cases, so a guest will\n", len(left))
	if err := runInGuest(ctx, job, shared); err != nil {
		return errors.Join(hostErr, err)
	}
	if ran := readList(shared, claimedList); !slices.Equal(left, ran) {
		return fmt.Errorf("the guest was left %q but ran %q", left, ran)
	}
	return hostErr
}

// ToolPath is PATH with the directories that hold mkfs and lvm, which only root has by default.
func ToolPath() string { return os.Getenv("PATH") + ":/usr/sbin:/sbin" }

func runOnHost(ctx context.Context, job Job, shared string, can Need) error {
	job.Env = append(slices.Clone(job.Env), passVariable+"="+hostPass, sharedVariable+"="+shared)
	cmd := job.command(ctx, os.Stdout)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if can != 0 {
		// When the first process of these namespaces ends, so does every other, and every mount.
		cmd.SysProcAttr.Cloneflags, cmd.SysProcAttr.Unshareflags = unix.CLONE_NEWPID, unix.CLONE_NEWNS
	}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("on the host: %w", errors.Join(err, ctx.Err()))
	}
	return nil
}

func enterHostPass() error {
	if hostCan() == 0 {
		return nil
	}
	if err := unix.Mount("proc", "/proc", "proc", 0, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	image := Scratch() + ".img"
	if err := MakeDisk(image, scratchSize, "mkfs.xfs", "-q", "-l", "size=64m"); err != nil {
		return err
	}
	device, err := AttachDisk(image)
	if err != nil {
		return err
	}
	return MountAt(Scratch(), device, "xfs", "")
}

func runInGuest(ctx context.Context, job Job, shared string) error {
	// The log of files that `go test` asks for is at a path that the guest cannot write.
	job.Args = slices.DeleteFunc(slices.Clone(job.Args), func(arg string) bool { return strings.HasPrefix(arg, "-test.testlogfile") })
	guest := Guest{Shared: shared, Job: job, Scratch: filepath.Join(shared, "guest.img"), Output: os.Stdout}
	if err := MakeScratchDisk(guest.Scratch); err != nil {
		return err
	}
	return guest.Run(ctx)
}

// MakeDisk makes a sparse file, and runs mkfs on it if that is given.
func MakeDisk(path string, bytes int64, mkfs ...string) error {
	if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, bytes)); err != nil || len(mkfs) == 0 {
		return err
	}
	_, err := Command(context.Background(), append(mkfs, path)...)
	return err
}

// MakeScratchDisk makes a disk for Guest.Scratch.
func MakeScratchDisk(path string) error {
	return MakeDisk(path, scratchSize, "mkfs.ext4", "-q", "-m", "0", "-i", "4194304", "-J", "size=64",
		"-O", "sparse_super2,^resize_inode", "-E", "lazy_itable_init=1,lazy_journal_init=1")
}

// AttachDisk puts a loop device on a file and returns its path. Release detaches it.
func AttachDisk(path string) (string, error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return "", err
	}
	defer file.Close()
	device, err := loop.Attach(file, loop.Config{Label: "headroom-lab", SectorSize: 512})
	return device.Path, err
}

// MountAt makes a directory and mounts on it.
func MountAt(path, source, kind, options string) error {
	if err := errors.Join(os.MkdirAll(path, 0o755), unix.Mount(source, path, kind, 0, options)); err != nil {
		return fmt.Errorf("mount %s: %w", path, err)
	}
	return nil
}

// Command runs a program and returns its standard output. An error holds all that it printed.
func Command(ctx context.Context, args ...string) (string, error) {
	if _, err := exec.LookPath(args[0]); err != nil {
		if err := os.Setenv("PATH", ToolPath()); err != nil {
			return "", err
		}
	}
	return Output(exec.CommandContext(ctx, args[0], args[1:]...))
}

// Output is Command for a command that is already set up.
func Output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		return string(output), fmt.Errorf("%s: %w\n%s%s", strings.Join(cmd.Args, " "), err, output, stderr.String())
	}
	return string(output), nil
}
