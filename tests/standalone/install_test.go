package standalone

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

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
