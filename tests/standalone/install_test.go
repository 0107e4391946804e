package standalone

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/docs"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestDocumentedStandalone(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.NewDriver(t, nil)
		commands := strings.Replace(docs.Block(t, "docs/install.md", "headroom standalone"), "headroom standalone", "exec headroom standalone", 1)
		d.Binary, d.Args, d.Env = "sh", []string{"-ec", commands}, []string{"DIR=" + d.Dir, "PATH=" + lab.Shared() + ":" + os.Getenv("PATH")}
		d.Start().Create(rig.XFS, gib).Mount().RequireSeen()
	})
}

func TestGoInstallFromAClone(t *testing.T) {
	installed := filepath.Join(lab.Shared(), "installed")
	if !lab.InGuest() {
		clone := filepath.Join(lab.Shared(), "clone")
		rig.Run(t, "git", "-c", "safe.directory=*", "clone", "--quiet", "../..", clone)
		install := exec.CommandContext(t.Context(), "go", "install", "-trimpath", "./cmd/driver")
		install.Dir, install.Env = clone, append(os.Environ(), "GOBIN="+installed)
		_, err := lab.Output(install)
		require.NoError(t, err)
		require.NoError(t, os.RemoveAll(clone))
	}
	lab.Run(t, "serves a volume", 0, func(t *testing.T) {
		t.Chdir("/")
		d := rig.NewDriver(t, rig.ThickLoop.NewPool(t, gib))
		d.Binary = filepath.Join(installed, "driver")
		v := d.Start().Create(rig.XFS, 300*mib).Mount()
		v.Grow(600 * mib)
		v.RequireSeen()
	})
}
