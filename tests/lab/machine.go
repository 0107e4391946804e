package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
)

// Machine is a virtual machine under QEMU.
type Machine struct {
	// Kernel is a directory that the function Kernel returned, and Settings go on its command line.
	Kernel, Settings string
	// Console is the file that takes the serial port's output.
	Console   string
	MemoryMiB int
	// Disks become /dev/vda and on.
	Disks []string
	// HonestDisks passes the machine's flushes on to the host's disk.
	HonestDisks bool
	// Devices are further arguments for QEMU.
	Devices []string
}

// kernelSettings save an emulated processor work that has nothing to do with storage.
// On a busy host, the check of the timer fails, and the kernel then runs with a wrong clock.
const kernelSettings = "console=ttyS0 loglevel=4 panic=-1 mitigations=off norandmaps nokaslr init_on_alloc=0 tsc=reliable cryptomgr.notests audit=0 no_timer_check"

var hardwareVirtualisation = regexp.MustCompile(`\b(vmx|svm)\b`)

// processors checks the host's too, because some machines have a /dev/kvm that runs no ordinary kernel.
func processors() []string {
	cpu, _ := os.ReadFile("/proc/cpuinfo")
	if hardwareVirtualisation.Match(cpu) && opens("/dev/kvm") {
		return []string{"-accel", "kvm", "-cpu", "host", "-smp", strconv.Itoa(min(runtime.NumCPU(), 4))}
	}
	// Under several threads, a kernel that patches its own code can panic. With one, a second processor only adds waiting.
	return []string{"-accel", "tcg,thread=single,tb-size=1024", "-cpu", "Nehalem", "-smp", "1"}
}

func quoteForQEMU(path string) string { return strings.ReplaceAll(path, ",", ",,") }

// Run runs the machine until it stops. Ending ctx pulls the plug.
func (m Machine) Run(ctx context.Context, output io.Writer) error {
	args := append([]string{"qemu-system-x86_64"}, processors()...)
	args = append(args, "-nodefaults", "-no-reboot", "-display", "none", "-m", strconv.Itoa(m.MemoryMiB),
		"-kernel", filepath.Join(m.Kernel, "vmlinuz"), "-initrd", filepath.Join(m.Kernel, "initramfs"),
		"-append", kernelSettings+" "+m.Settings, "-serial", "file:"+m.Console)
	cache := "unsafe"
	if m.HonestDisks {
		cache = "writeback"
	}
	for _, disk := range m.Disks {
		args = append(args, "-drive", "file="+quoteForQEMU(disk)+",format=raw,if=virtio,discard=unmap,cache="+cache)
	}
	// Hiding that output may be a file gives QEMU a pipe, which it can reopen.
	qemu := Job{Args: append(args, m.Devices...)}.command(ctx, io.MultiWriter(output))
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	if err := qemu.Run(); err != nil {
		return fmt.Errorf("qemu: %w", errors.Join(err, ctx.Err()))
	}
	return nil
}
