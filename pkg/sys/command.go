package sys

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// Command is a program and its arguments. No shell is involved.
type Command struct {
	Name string
	Args []string
	// Holds, if set, is a lock that the command keeps until it exits. Such a
	// command may finish after our death; any other dies with us.
	Holds *Lock
}

// ExitError is a command that ran and failed.
type ExitError struct {
	Code   int
	Output string
}

func (e *ExitError) Error() string { return fmt.Sprintf("exit status %d: %s", e.Code, e.Output) }

// Run runs a command that changes something. It is never cancelled half way.
func (c Command) Run(ctx context.Context) error {
	return Step(c.label(), func() error {
		_, err := c.execute(context.WithoutCancel(ctx))
		return err
	})
}

// Output runs a command that only reads, and returns what it printed.
func (c Command) Output(ctx context.Context) ([]byte, error) {
	output, err := c.execute(ctx)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.label(), err)
	}
	return output, nil
}

func (c Command) label() string {
	if len(c.Args) > 0 && !strings.HasPrefix(c.Args[0], "-") {
		return c.Name + " " + c.Args[0]
	}
	return c.Name
}

func (c Command) execute(ctx context.Context) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, c.Name, c.Args...)
	cmd.Env = append(os.Environ(), "LC_ALL=C", "LVM_SUPPRESS_FD_WARNINGS=1")
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	// Its own process group keeps a terminal's Ctrl-C from reaching it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if c.Holds != nil {
		// As standard input, because lvm closes every other inherited file.
		cmd.Stdin, cmd.SysProcAttr.Pdeathsig = c.Holds.file, 0
	}
	start := time.Now()
	err := cmd.Run()
	slog.DebugContext(ctx, "ran command", "command", c.label(), "args", c.Args, "duration", time.Since(start))
	if exit := (*exec.ExitError)(nil); errors.As(err, &exit) && ctx.Err() == nil {
		said := strings.Join(strings.Fields(stderr.String()+" "+stdout.String()), " ")
		return nil, &ExitError{Code: exit.ExitCode(), Output: fmt.Sprintf("%.800s", said)}
	}
	return stdout.Bytes(), errors.Join(err, ctx.Err())
}

// RequireTool fails, naming the package to install, if a program is not on PATH.
func RequireTool(name, providedBy string) error {
	if _, err := exec.LookPath(name); err != nil {
		return fmt.Errorf("%s is not on PATH: install the package %s", name, providedBy)
	}
	return nil
}
