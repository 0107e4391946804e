package standalone

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func startUdev(t *testing.T) {
	t.Helper()
	daemon := exec.CommandContext(t.Context(), "/lib/systemd/systemd-udevd")
	require.NoError(t, daemon.Start())
	t.Cleanup(func() {
		_ = daemon.Wait()
		require.NoError(t, os.RemoveAll("/run/udev"))
	})
	rig.Eventually(t, "udev answers", func() bool { _, err := lab.Command(t.Context(), "udevadm", "control", "--ping"); return err == nil })
}

// Real nodes have udev, which opens each new or changed device behind the driver's back.
func TestWithUdev(t *testing.T) {
	lab.Run(t, "guest", lab.Disposable, func(t *testing.T) {
		pools := []*rig.Pool{rig.ThickLoop.NewPool(t, gib), rig.ThickLVM.NewPool(t, gib), rig.ThinLVM.NewPool(t, gib)}
		onHost := rig.Dir(t)
		require.NoError(t, os.WriteFile(onHost+"/lvm.conf", []byte("activation { monitoring = 0 }"), 0o600))
		inImage, err := filepath.Abs("../../deploy/image")
		require.NoError(t, err)
		startUdev(t)
		for _, settings := range []string{onHost, inImage} {
			for _, pool := range pools {
				d := rig.NewDriver(t, pool)
				d.Binary, d.Args = "env", append([]string{"--unset=DM_DISABLE_UDEV", "LVM_SYSTEM_DIR=" + settings, d.Binary}, d.Args...)
				v := d.Start().Create(rig.Ext4, 16*mib)
				v.Grow(32 * mib)
				rig.WriteRecords(t, v.Mount().DataPath(), 8)
				v.Grow(64 * mib)
				v.RequireSeen()
				rig.Run(t, "udevadm", "settle")
				device := mountAt(t, v.Staging).Source
				require.Contains(t, rig.Run(t, "udevadm", "info", device), "USEC_INITIALIZED", "udev never saw the device")
				v.Unmount()
				require.NoError(t, v.Delete())
				rig.Eventually(t, "the pool is empty", func() bool {
					return d.Capacity("default") > 900*mib && !strings.Contains(strings.Join(pool.Stored(t), ""), "hr-")
				})
				d.RequireNothingHeld()
				require.NotContains(t, d.Log(), "level=WARN")
				d.Kill()
			}
		}
	})
}
