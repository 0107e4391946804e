// Command cmd starts and ends the test cluster. Run it with `make cluster` and `make cluster-down`.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/lab"
)

// The files that `make cluster` leaves in the checkout.
const stateDir, dirFile = ".lab", ".lab/dir"

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "cluster:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	ctx := context.Background()
	switch {
	case len(args) == 1 && args[0] == "up":
		return up()
	case len(args) == 1 && args[0] == "down":
		return down(ctx)
	case len(args) == 1 && args[0] == "agent":
		return cluster.Agent()
	case len(args) < 2:
		return errors.New("usage: up | down | helm ARGUMENTS")
	case args[0] == "helm":
		tools, err := cluster.Tools(ctx)
		return cmp.Or(err, syscall.Exec(tools+"/bin/helm", args, os.Environ()))
	}
	c, err := cluster.Attach(args[1])
	if err != nil {
		return err
	}
	return c.Daemon(ctx)
}

func up() error {
	ctx, stop := lab.Interruptible()
	defer stop()
	if err := down(ctx); err != nil {
		return err
	}
	c, err := cluster.Up(ctx, cluster.UntilDown)
	if err == nil {
		err = writeEnvironment(ctx, c)
	}
	if err != nil && ctx.Err() == nil {
		_ = c.SaveLogs(ctx, filepath.Join(c.Source, stateDir, "logs"))
		err = fmt.Errorf("%w\nthe logs are in %s/logs", err, stateDir)
	}
	if err != nil {
		return errors.Join(err, c.Down(ctx))
	}
	fmt.Println("Run `source .lab/env` to reach it, and `make cluster-down` to end it.")
	return nil
}

// writeEnvironment copies what a user needs into the checkout, since the cluster's own files are root's.
func writeEnvironment(ctx context.Context, c *cluster.Cluster) error {
	dir := filepath.Join(c.Source, stateDir)
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
	env := fmt.Sprintf("export KUBECONFIG=%s\nexport PATH=%s:\"$PATH\"\nexport WORKLOAD_IMAGE=%s\nexport %s=%s\n",
		quote(dir+"/kubeconfig"), quote(dir+"/bin"), cluster.WorkloadImage, cluster.DirVariable, c.Dir)
	err := cmp.Or(os.MkdirAll(dir+"/bin", 0o755), os.WriteFile(dir+"/env", []byte(env), 0o644), os.WriteFile(dirFile, []byte(c.Dir), 0o644))
	for _, command := range [][]string{
		{"cp", c.Kubeconfig(), dir},
		{"cp", c.Tools + "/bin/kubectl", c.Tools + "/bin/helm", c.Plugin(), dir + "/bin"},
		{"chown", "-R", "--reference", c.Source, dir},
	} {
		_, commandErr := lab.Command(ctx, command...)
		err = cmp.Or(err, commandErr)
	}
	return err
}

func down(ctx context.Context) error {
	dir, err := os.ReadFile(dirFile)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	// Attach fails unless the directory really is a cluster's.
	if c, attachErr := cluster.Attach(string(dir)); attachErr == nil {
		err = c.Down(ctx)
	}
	return errors.Join(err, os.RemoveAll(stateDir))
}
