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
	Scratch   string
	Disks     []string
	MemoryMiB int
	// HonestDisks passes the guest's flushes on to the host's disk.
	HonestDisks bool
}

// Run boots the guest and returns the job's result. Ending ctx pulls the plug.
func (g Guest) Run(ctx context.Context) error {
	kernel, err := Kernel(ctx, os.Getenv(KernelVariable))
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
	machine := Machine{
		Kernel: kernel, Settings: "apparmor=0", Console: in(consoleFile), MemoryMiB: cmp.Or(g.MemoryMiB, 2048),
		Disks: append([]string{g.Scratch}, g.Disks...), HonestDisks: g.HonestDisks,
		Devices: []string{
			"-device", "virtio-serial", "-chardev", "file,id=output,path=/dev/stdout", "-device", "virtserialport,chardev=output",
			"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
			"-virtfs", "local,path=" + quoteForQEMU(g.Shared) + ",mount_tag=shared,security_model=none",
		},
	}
	if err := machine.Run(ctx, g.Output); err != nil {
		return err
	}
	result, err := os.ReadFile(in(resultFile))
	if err != nil || len(result) > 0 {
		console, _ := os.ReadFile(in(consoleFile))
		return fmt.Errorf("in the guest: %s\nits console ended with:\n%s", cmp.Or(string(result), "no result"), console[max(0, len(console)-2000):])
	}
	return nil
}
