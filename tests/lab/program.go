package lab

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Module is this project's import path.
const Module = "github.com/headroom-csi/headroom"

// Program is a command of this project that tests run.
type Program struct {
	Name, Package string
	// Tags are build tags, separated by commas.
	Tags string
	// Race builds it with the race detector.
	Race bool
}

// Driver is the driver as it is released.
var Driver = Program{Name: "headroom", Package: "cmd/driver"}

// Path returns where the program is, in a pass whose Main was given it.
func (p Program) Path() string { return filepath.Join(Shared(), p.Name) }

// Build compiles the program to path.
func (p Program) Build(ctx context.Context, path string) error {
	cmd := exec.CommandContext(ctx, "go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", fmt.Sprint("-race=", p.Race), "-tags", p.Tags, "-o", path, Module+"/"+p.Package)
	cmd.Env = append(os.Environ(), "CGO_ENABLED="+map[bool]string{true: "1", false: "0"}[p.Race])
	_, err := Output(cmd)
	return err
}
