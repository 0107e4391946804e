package standalone

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestReadOnlySysIsFoundAtOnce(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.NewDriver(t, rig.ThickLoop.NewPool(t, gib))
		d.Binary, d.Args = "unshare", append([]string{"--mount", "sh", "-ec", `mount -o remount,bind,ro /sys; exec "$@"`, "sh", d.Binary}, d.Args...)
		requireRefusal(t, d, "/sys is read-only", "mount the host's /sys")
	})
}

func TestExt4LogsNoErrorAndTakesNoThinSpace(t *testing.T) {
	lab.Run(t, "guest", lab.Disposable, func(t *testing.T) {
		thin := rig.ThinLVM.NewPool(t, 64*gib)
		const clearLog, readLog = 5, 3
		rig.Must(unix.Klogctl(clearLog, nil))(t)
		for _, pool := range []*rig.Pool{rig.ThickLoop.NewPool(t, 64*gib), thin} {
			v := rig.Start(t, pool).Create(rig.Ext4, gib).Mount()
			v.Grow(32 * gib)
			rig.WriteRecords(t, v.DataPath(), 8)
			options := rig.Must(os.ReadFile("/proc/fs/ext4/" + strings.TrimPrefix(mountAt(t, v.Staging).Source, "/dev/") + "/options"))(t)
			require.Contains(t, string(options), "noinit_itable")
		}
		// The kernel would begin to zero inode tables within five seconds.
		time.Sleep(7 * time.Second)
		log := make([]byte, mib)
		log = log[:rig.Must(unix.Klogctl(readLog, log))(t)]
		// The growth itself can race with the zeroing of one table.
		require.LessOrEqual(t, strings.Count(string(log), "WRITE_ZEROES"), 1, "%s", log)
		used := thin.Run(t, "lvs", "--noheadings", "-o", "data_percent", thin.Group+"/"+rig.ThinPool)
		require.Regexp(t, `^0\.0[0-4]$`, used, "the tables would be 0.8% of the pool")
	})
}
