package standalone

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

func allocated(t *testing.T, path string) int64 {
	t.Helper()
	var stat unix.Stat_t
	require.NoError(t, unix.Stat(path, &stat))
	return stat.Blocks * 512
}

func kernelRefusesDiscards(t *testing.T) bool {
	t.Helper()
	return version.MustParseGeneric(rig.Run(t, "uname", "-r")).AtLeast(version.MajorMinor(5, 19))
}

func ext4Field(t *testing.T, v *rig.Volume, name string) string {
	t.Helper()
	match := regexp.MustCompile(`(?m)^` + name + `: +(.*)$`).FindStringSubmatch(rig.Run(t, "dumpe2fs", "-h", v.Path()))
	require.NotNil(t, match, name)
	return match[1]
}

// inodeTablesZeroed looks at the groups that mkfs made.
func inodeTablesZeroed(t *testing.T, v *rig.Volume) bool {
	t.Helper()
	return strings.Count(rig.Run(t, "dumpe2fs", mountAt(t, v.Staging).Source), "ITABLE_ZEROED") >= 8
}

func mountAt(t *testing.T, path string) *mountinfo.Info {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(path))
	require.NoError(t, err)
	require.Len(t, mounts, 1, "mounts at %s", path)
	return mounts[0]
}

func requireWriteFails(t *testing.T, path string) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_SYNC, 0o600)
	if err == nil {
		_, err = file.Write(records.Record(0))
		require.NoError(t, file.Close())
	}
	require.Error(t, err, "a write to %s worked", path)
}

func devicesUnder(t *testing.T, dir string) int {
	t.Helper()
	devices, err := lab.Devices(dir)
	require.NoError(t, err)
	return len(devices)
}
