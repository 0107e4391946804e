package lab

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Job is a command to run.
type Job struct {
	Args, Env []string
	Dir       string
}

func (j Job) command(ctx context.Context, output io.Writer) *exec.Cmd {
	cmd := exec.CommandContext(ctx, j.Args[0], j.Args[1:]...)
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = j.Env, j.Dir, output, output, time.Second
	return cmd
}

// orders is what the guest's init is told.
type orders struct {
	Job
	Modules string
}

// The files in a guest's shared directory.
const ordersFile, resultFile, consoleFile = "orders.json", "result", "console.log"

// Guest is a virtual machine that sees the host's files, runs one job and stops.
type Guest struct {
	// Shared is the one host directory that the guest can write to, as GuestShared.
	Shared string
	Job    Job
	Output io.Writer
	// Scratch is from MakeScratchDisk. Disks follow it, as /dev/vdb and on.
	Scratch string
	Disks   []string
	// Tap, if set, is the host's end of the guest's network card.
	Tap, MAC  string
	MemoryMiB int
	CPUs      int
	// HonestDisks passes the guest's flushes on to the host's disk.
	HonestDisks bool
}

var hardwareVirtualisation = regexp.MustCompile(`\b(vmx|svm)\b`)

// accelerator checks the processor too, because some machines have a /dev/kvm that runs no ordinary kernel.
func accelerator() []string {
	if cpu, _ := os.ReadFile("/proc/cpuinfo"); hardwareVirtualisation.Match(cpu) && opens("/dev/kvm") {
		return []string{"-accel", "kvm", "-cpu", "host"}
	}
	return []string{"-accel", "tcg,tb-size=1024", "-cpu", "Nehalem"}
}

func (g Guest) arguments(kernel string) []string {
	// QEMU reads a doubled comma as one.
	quote := strings.NewReplacer(",", ",,").Replace
	args := append(accelerator(),
		"-nodefaults", "-no-reboot", "-display", "none",
		"-smp", strconv.Itoa(cmp.Or(g.CPUs, min(runtime.NumCPU(), 4))), "-m", strconv.Itoa(cmp.Or(g.MemoryMiB, 2048)),
		"-kernel", filepath.Join(kernel, "vmlinuz"), "-initrd", filepath.Join(kernel, "initramfs"),
		"-append", "console=ttyS0 loglevel=4 panic=-1 mitigations=off norandmaps nokaslr init_on_alloc=0 tsc=reliable cryptomgr.notests apparmor=0 audit=0",
		"-serial", "file:"+filepath.Join(g.Shared, consoleFile),
		"-device", "virtio-serial", "-chardev", "file,id=output,path=/dev/stdout", "-device", "virtserialport,chardev=output",
		"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
		"-virtfs", "local,path="+quote(g.Shared)+",mount_tag=shared,security_model=none",
	)
	cache := map[bool]string{true: "writeback", false: "unsafe"}[g.HonestDisks]
	for _, disk := range append([]string{g.Scratch}, g.Disks...) {
		args = append(args, "-drive", "file="+quote(disk)+",format=raw,if=virtio,discard=unmap,cache="+cache)
	}
	if g.Tap != "" {
		args = append(args, "-netdev", "tap,id=net,script=no,downscript=no,ifname="+g.Tap, "-device", "virtio-net-pci,romfile=,netdev=net,mac="+g.MAC)
	}
	return args
}

// Run boots the guest and returns the job's result. Ending ctx pulls the plug.
func (g Guest) Run(ctx context.Context) error {
	kernel, err := kernelDir(ctx)
	if err != nil {
		return err
	}
	// Every binary that imports this package can be the guest's init.
	self, err := os.Executable()
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(orders{g.Job, filepath.Join(kernel, "lib", "modules")})
	if err != nil {
		return err
	}
	in := func(name string) string { return filepath.Join(g.Shared, name) }
	_, _ = os.Remove(in("init")), os.Remove(in(resultFile))
	if err := errors.Join(os.WriteFile(in(ordersFile), encoded, 0o600), os.Symlink(self, in("init"))); err != nil {
		return err
	}
	// Hiding that Output may be a file gives QEMU a pipe, which it can reopen.
	qemu := Job{Args: append([]string{"qemu-system-x86_64"}, g.arguments(kernel)...)}.command(ctx, io.MultiWriter(g.Output))
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if err := qemu.Run(); err != nil {
		return fmt.Errorf("qemu: %w", errors.Join(err, ctx.Err()))
	}
	result, err := os.ReadFile(in(resultFile))
	if err != nil || len(result) > 0 {
		console, _ := os.ReadFile(in(consoleFile))
		return fmt.Errorf("in the guest: %s\nits console ended with:\n%s", cmp.Or(string(result), "no result"), console[max(0, len(console)-2000):])
	}
	return nil
}
