// Package crash interrupts the real driver on real devices, and checks that nothing is lost.
// With -short it runs a quick part. docs/recovery.md lists what it shows.
package crash

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

var (
	faultyDriver = lab.Program{Name: "headroom-faults", Package: lab.Driver.Package, Tags: "faults"}
	racingDriver = lab.Program{Name: "headroom-race", Package: lab.Driver.Package, Race: true}
)

func TestMain(m *testing.M) {
	if kind := os.Getenv(powerVariable); kind != "" {
		os.Exit(lab.RunScript(func(s *lab.Script) { liveUntilCut(s, kind) }))
	}
	lab.Main(m, lab.Driver, faultyDriver, racingDriver)
}

const (
	mib = size.MiB
	gib = size.GiB
)

var (
	contents = []string{rig.Ext4, rig.XFS, rig.Block}
	smallest = map[string]int64{rig.Ext4: 16 * mib, rig.XFS: 300 * mib, rig.Block: 8 * mib}
)

// state is how far up its life a volume is.
type state int

const (
	absent state = iota
	created
	staged
	published
)

func (s state) String() string { return []string{"absent", "created", "staged", "published"}[s] }

// The calls that lead from a state to the next, and from the next back.
var (
	up   = []func(*rig.Volume) error{(*rig.Volume).Create, (*rig.Volume).Stage, (*rig.Volume).Publish}
	down = []func(*rig.Volume) error{(*rig.Volume).Delete, (*rig.Volume).Unstage, (*rig.Volume).Unpublish}
)

func move(t rig.T, v *rig.Volume, from, to state) {
	t.Helper()
	for ; from < to; from++ {
		require.NoError(t, up[from](v), "from %s", from)
	}
	for ; from > to; from-- {
		require.NoError(t, down[from-1](v), "from %s", from)
	}
}

// foresee gives a planned volume the id that it will have, so that it can be deleted half made.
func foresee(t rig.T, d *rig.Driver, v *rig.Volume) *rig.Volume {
	t.Helper()
	_, rest, ok := strings.Cut(d.Log(), "pool=default id=")
	require.True(t, ok)
	v.ID = volume.ID{Node: volume.NodeHash("node-a"), Pool: rest[:32], Key: volume.KeyOf(v.Name)}.String()
	return v
}

// observe asks the mount table and the pool's own files, never the driver.
func observe(t rig.T, v *rig.Volume) state {
	t.Helper()
	mounts := func(dir string) int {
		points, err := lab.Mounted(dir)
		require.NoError(t, err)
		require.LessOrEqual(t, len(points), 1, "mounts are stacked at %s", dir)
		return len(points)
	}
	if _, err := os.Stat(v.Path()); err != nil {
		require.Zero(t, mounts(v.Staging)+mounts(v.Target), "a volume that does not exist is mounted")
		return absent
	}
	require.LessOrEqual(t, mounts(v.Target), mounts(v.Staging), "published but not staged")
	return created + state(mounts(v.Staging)+mounts(v.Target))
}

// requireAccountsAddUp checks that the pool holds these volumes and nothing else, and offers all the rest.
func requireAccountsAddUp(t rig.T, d *rig.Driver, poolSize int64, volumes ...*rig.Volume) {
	t.Helper()
	for _, v := range volumes {
		poolSize -= rig.Length(t, v.Path())
	}
	rig.Eventually(t, "deleted volumes are wiped", func() bool { return d.Capacity("default") >= poolSize })
	require.Equal(t, poolSize, d.Capacity("default"))
	stored := d.Pool.Stored(t)
	require.Len(t, stored, len(volumes))
	for _, v := range volumes {
		require.True(t, slices.ContainsFunc(stored, func(name string) bool { return strings.HasSuffix(v.ID, strings.TrimPrefix(name, "hr-")) }))
	}
}
