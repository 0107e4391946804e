package standalone

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

func onLVM(t *testing.T, kind rig.Kind, bytes int64, body func(t *testing.T, pool *rig.Pool)) {
	t.Helper()
	lab.Run(t, kind.Name, lab.LVM, func(t *testing.T) { body(t, kind.NewPool(t, bytes).With("growth-reserve=0")) })
}

func TestCallWaitsForTheWipeOfTheSpaceThatItNeeds(t *testing.T) {
	onLVM(t, rig.ThickLVM, 64*mib, func(t *testing.T, pool *rig.Pool) {
		d := rig.Start(t, pool)
		v := d.Create(rig.Block, 64*mib).Mount()
		overwrite(t, v.Target, 20*mib, records.Record(1))
		v.Unmount()
		require.NoError(t, v.Delete())

		v = d.Create(rig.Block, 64*mib).Mount()
		require.Equal(t, digestOfZeros(t, 64*mib), digest(t, v.Target))
		overwrite(t, v.Target, 20*mib, records.Record(1))
		v.Unmount()

		// As if the driver had died just after it renamed the volume for wiping.
		d.Kill()
		name := filepath.Base(v.Path())
		pool.Run(t, "lvrename", pool.Group, name, strings.Replace(name, "hr-", "hr-wipe-", 1)+"-ABCDEF")
		require.Equal(t, digestOfZeros(t, 64*mib), digest(t, d.Start().Create(rig.Block, 64*mib).Path()))
	})
}

func digestOfZeros(t *testing.T, bytes int64) string {
	t.Helper()
	path := filepath.Join(rig.Dir(t), "zeros")
	require.NoError(t, lab.MakeDisk(path, bytes))
	return digest(t, path)
}

func TestOthersLogicalVolumesAndSignatures(t *testing.T) {
	onLVM(t, rig.ThickLVM, 400*mib, func(t *testing.T, pool *rig.Pool) {
		pool.Run(t, "lvcreate", "--size", "64m", "--name", "old", pool.Group)
		rig.Run(t, "mkfs.ext4", "-q", "/dev/"+pool.Group+"/old")
		lookalike := "hr-new-" + strings.Repeat("a", 32)
		pool.Run(t, "lvcreate", "--size", "4m", "--name", lookalike, pool.Group)
		pool.Run(t, "lvremove", "--yes", pool.Group+"/old")

		d := rig.Start(t, pool)
		require.Equal(t, 396*mib, d.Capacity("default"))
		v := d.Create(rig.Block, 64*mib)
		require.Empty(t, rig.Run(t, "wipefs", v.Path()), "a new volume shows no signature")
		require.Contains(t, pool.Stored(t), lookalike, "it has no tag of ours")

		require.Empty(t, d.Commands(func() {
			d.Capacity("default")
			_, err := v.Mount().Stats()
			require.NoError(t, err)
		}))

		// Space that went behind the driver's back is a refusal like any other.
		pool.Run(t, "lvcreate", "--size", "200m", "--name", "new", pool.Group)
		_, err := v.Expand(300 * mib)
		rig.RequireCode(t, err, codes.OutOfRange, "the largest size that fits is 196Mi")
	})
}

func TestGroupThatChangesUnderTheDriver(t *testing.T) {
	onLVM(t, rig.ThickLVM, 400*mib, func(t *testing.T, pool *rig.Pool) {
		d := rig.Start(t, pool)
		v := d.Create(rig.XFS, 300*mib).Mount()
		rig.WriteRecords(t, v.DataPath(), 8)
		name := pool.Group + "/" + filepath.Base(v.Path())

		pool.Run(t, "lvextend", "--size", "380m", name)
		v.Grow(340 * mib)
		require.Equal(t, 380*mib, rig.Length(t, v.Path()), "an extension by hand is kept")

		pool.Devices = append(pool.Devices, rig.Disk(t, pool.Dir, gib))
		pool.Run(t, "vgextend", pool.Group, pool.Devices[1])
		v.Grow(gib)
		v.RequireSeen()

		// As a killed lvm command leaves it.
		d.Kill()
		rig.Run(t, "dmsetup", "suspend", v.Path())
		d.Start()
		rig.WriteRecords(t, v.DataPath(), 16)

		// As after a reboot.
		v.Unmount()
		pool.Run(t, "vgchange", "--activate", "n", pool.Group)
		d.Restart()
		v.Grow(1200 * mib)
		v.Mount().RequireSeen()
		rig.RequireRecords(t, v.DataPath(), 16)
	})
}

func TestDeadDeviceElsewhereDoesNotHangTheGroup(t *testing.T) {
	lab.Run(t, "thick-lvm", lab.Disposable, func(t *testing.T) {
		d := rig.NewDriver(t, rig.ThickLVM.NewPool(t, 64*mib))
		// Reading a loop device on a suspended mapping blocks.
		dir := rig.Dir(t)
		rig.Run(t, "dmsetup", "create", "dead", "--table", "0 65536 linear "+rig.Disk(t, dir, 64*mib)+" 0")
		_, err := lab.AttachDisk("/dev/mapper/dead")
		require.NoError(t, err)
		rig.Run(t, "dmsetup", "suspend", "dead")
		defer rig.Run(t, "dmsetup", "resume", "dead")
		d.Start().Create(rig.Block, 4*mib).Grow(8 * mib)
		require.Contains(t, d.Log(), "a device does not answer")
		d.Restart()
		require.NotContains(t, d.Log(), "level=WARN", "the group's devices are known by now")
	})
}

func TestNearlyFullThinPoolMakesNoNewPromises(t *testing.T) {
	onLVM(t, rig.ThinLVM, 32*mib-rig.ThinSpare, func(t *testing.T, pool *rig.Pool) {
		d := rig.Start(t, pool.With("overcommit=10"))
		v := d.Create(rig.Block, 64*mib).Mount()
		overwrite(t, v.Target, 0, bytes.Repeat([]byte{1}, int(30*mib)))
		require.Zero(t, d.Capacity("default"))
		rig.RequireCode(t, d.Plan(rig.Block, mib).Create(), codes.ResourceExhausted, "data is 93% full")
		_, err := v.Expand(128 * mib)
		rig.RequireCode(t, err, codes.OutOfRange, "data is 93% full")

		pool.Run(t, "lvextend", "--size", "64m", pool.Group+"/"+rig.ThinPool)
		v.Grow(128 * mib)

		d.Kill()
		pool.Run(t, "lvchange", "--zero", "n", pool.Group+"/"+rig.ThinPool)
		requireRefusal(t, d, "lvchange --zero y")
	})
}

func TestThickAndThinPoolsShareAGroup(t *testing.T) {
	onLVM(t, rig.ThinLVM, 64*mib, func(t *testing.T, pool *rig.Pool) {
		d := rig.Start(t, pool, "--pool", "name=thick,type=lvm,growth-reserve=0,vg="+pool.Group)
		thin, thick := d.Create(rig.Block, 8*mib), d.Plan(rig.Block, 16*mib)
		thick.Parameters = map[string]string{"pool": "thick"}
		require.NoError(t, thick.Create())
		d.Restart()
		require.ElementsMatch(t, []string{thin.ID, thick.ID}, listed(t, d, 0))
		require.Equal(t, 56*mib, d.Capacity("default"))
		require.Equal(t, 208*mib-rig.ThinSpare, d.Capacity("thick"))

		requireRefusal(t, rig.NewDriver(t, pool), "another process")
		requireRefusal(t, rig.NewDriver(t, &rig.Pool{Settings: "type=lvm,vg=" + pool.Group + "x"}), "was not found", "vgcreate")
		requireRefusal(t, rig.NewDriver(t, &rig.Pool{Settings: "type=lvm,thinpool=x,vg=" + pool.Group}), "no thin pool", "lvcreate")
		_, err := os.Stat(thick.Path())
		require.NoError(t, err)
	})
}
