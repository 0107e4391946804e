package sys

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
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
		var stdout bytes.Buffer
		err := c.execute(context.WithoutCancel(ctx), &stdout)
		if exit := (*ExitError)(nil); errors.As(err, &exit) {
			exit.Output = excerpt(exit.Output + " " + stdout.String())
		}
		return err
	})
}

// Output runs a command that only reads, and returns what it printed.
func (c Command) Output(ctx context.Context) ([]byte, error) {
	var output []byte
	err := c.Stream(ctx, func(stdout io.Reader) (err error) {
		output, err = io.ReadAll(stdout)
		return err
	})
	return output, err
}

// Stream is Output for a command that may print more than fits in memory.
func (c Command) Stream(ctx context.Context, read func(io.Reader) error) error {
	reader, writer := io.Pipe()
	ended := make(chan error, 1)
	go func() { ended <- errors.Join(c.execute(ctx, writer), writer.Close()) }()
	if err := errors.Join(read(reader), reader.Close(), <-ended); err != nil {
		return fmt.Errorf("%s: %w", c.label(), err)
	}
	return nil
}

func excerpt(output string) string {
	return fmt.Sprintf("%.800s", strings.Join(strings.Fields(output), " "))
}

func (c Command) label() string {
	if len(c.Args) > 0 && !strings.HasPrefix(c.Args[0], "-") {
		return c.Name + " " + c.Args[0]
	}
	return c.Name
}

func (c Command) execute(ctx context.Context, stdout io.Writer) error {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, c.Name, c.Args...)
	cmd.Env = append(os.Environ(), "LC_ALL=C", "LVM_SUPPRESS_FD_WARNINGS=1")
	cmd.Stdout, cmd.Stderr = stdout, &stderr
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
		return &ExitError{Code: exit.ExitCode(), Output: excerpt(stderr.String())}
	}
	return errors.Join(err, ctx.Err())
}

// RequireTool fails, naming the package to install, if a program is not on PATH.
func RequireTool(name, providedBy string) error {
	if _, err := exec.LookPath(name); err != nil {
		return fmt.Errorf("%s is not on PATH: install the package %s", name, providedBy)
	}
	return nil
}
