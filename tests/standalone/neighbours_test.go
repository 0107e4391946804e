package standalone

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestAdministratorsSnapshotIsNeverDestroyed(t *testing.T) {
	for _, kind := range []rig.Kind{rig.ThickLVM, rig.ThinLVM} {
		onLVM(t, kind, 64*mib, func(t *testing.T, pool *rig.Pool) {
			d := rig.Start(t, pool)
			v := d.Create(rig.Block, 8*mib)
			rig.WriteRecords(t, v.Path(), 8)
			kept := []string{"backup"}
			pool.Run(t, "lvcreate", "--snapshot", "--size", "4m", "--name", "backup", v.Path())
			if kind.Thin {
				pool.Run(t, "lvcreate", "--snapshot", "--setactivationskip", "n", "--name", "independent", v.Path())
				kept = append(kept, "independent")
			}
			rig.RequireCode(t, v.Delete(), codes.FailedPrecondition, "lvremove "+pool.Group+"/backup")
			pool.Run(t, "vgchange", "--activate", "n", pool.Group)
			rig.RequireCode(t, v.Delete(), codes.FailedPrecondition, "backup")
			pool.Run(t, "vgchange", "--activate", "y", pool.Group)
			rig.RequireRecords(t, "/dev/"+pool.Group+"/backup", 8)

			pool.Run(t, "lvremove", "--yes", pool.Group+"/backup")
			require.NoError(t, v.Delete())
			rig.Eventually(t, "the volume is gone", func() bool { return len(pool.Stored(t)) == len(kept)-1 })
			for _, name := range kept[1:] {
				rig.RequireRecords(t, "/dev/"+pool.Group+"/"+name, 8)
			}
		})
	}
}

func TestTenantsGroupOfTheSameNameIsIgnored(t *testing.T) {
	onLVM(t, rig.ThickLVM, 64*mib, func(t *testing.T, pool *rig.Pool) {
		d := rig.Start(t, pool)
		v := d.Create(rig.Block, 16*mib).Mount()
		// Kubelet puts a loop device on every raw block volume.
		inside := rig.ThickLVM.Group(pool.Dir, pool.Group, rig.Must(lab.AttachDisk(v.Target))(t))
		// A tenant has a /dev of its own, without the links that would keep lvm from using the name.
		require.NoError(t, os.RemoveAll("/dev/"+pool.Group))
		inside.Make(t, 0)
		require.NoError(t, os.RemoveAll(d.StateDir()))
		d.Restart()
		require.Equal(t, 48*mib, d.Capacity("default"))

		// Nor does a second real disk with that name matter, once the group is known.
		require.NoError(t, os.RemoveAll("/dev/"+pool.Group))
		rig.ThickLVM.Group(pool.Dir, pool.Group, rig.Disk(t, pool.Dir, 32*mib)).Make(t, 0)
		pool.Devices = append(pool.Devices, rig.Disk(t, pool.Dir, 17*mib))
		pool.Run(t, "vgextend", pool.Group, pool.Devices[1])
		d.Restart()
		require.Equal(t, 64*mib, d.Capacity("default"))
		v.Grow(32 * mib)

		d.Kill()
		note := filepath.Join(d.StateDir(), "group-"+pool.Group+".json")
		require.NoError(t, os.WriteFile(note, []byte(`{"uuid":"OfAGroupWhoseDiskIsLate"}`), 0o600))
		requireRefusal(t, d, "is not the one that held the pool", note)
		require.NoError(t, os.Remove(note))
		requireRefusal(t, d, "2 volume groups are named", "vgrename")
	})
}

func TestHostsSettingsChangeNoReport(t *testing.T) {
	onLVM(t, rig.ThinLVM, 64*mib, func(t *testing.T, pool *rig.Pool) {
		d := rig.NewDriver(t, pool)
		settings := string(rig.Must(os.ReadFile("../../deploy/image/lvm.conf"))(t))
		settings = strings.Replace(settings, "use_devicesfile = 0", "use_devicesfile = 1", 1) + `
report { compact_output = 1 list_item_separator = ";" prefixes = 1 output_format = "json" }
log { report_command_log = 1 command_names = 1 verbose = 1 }`
		require.NoError(t, os.WriteFile(filepath.Join(d.Dir, "lvm.conf"), []byte(settings), 0o600))
		d.Env = []string{"LVM_SYSTEM_DIR=" + d.Dir}
		v := d.Start().Create(rig.Block, 8*mib)
		d.Restart()
		require.Equal(t, []string{v.ID}, listed(t, d, 0))
		require.Equal(t, 56*mib, d.Capacity("default"))
		v.Grow(16 * mib)
	})
}

func TestFullMetadataArea(t *testing.T) {
	lab.Run(t, "thick-lvm", lab.LVM, func(t *testing.T) {
		dir := rig.Dir(t)
		pool := rig.ThickLVM.Group(dir, "small-metadata", rig.Disk(t, dir, 64*mib))
		pool.Run(t, "vgcreate", "--metadatasize", "60k", "--dataalignment", "64k", pool.Group, pool.Devices[0])
		d := rig.Start(t, pool.With("growth-reserve=0"))
		v := d.Create(rig.Block, 4*mib)
		rig.WriteRecords(t, v.Path(), 8)
		tags := 0
		addTags := func(count, length int) error {
			var args []string
			for range count {
				tags++
				args = append(args, "--addtag", fmt.Sprintf("%0*d", length, tags))
			}
			_, err := lab.Command(t.Context(), pool.Command("vgchange", append(args, pool.Group)...)...)
			return err
		}
		for range 2 {
			require.NoError(t, addTags(8, 1000))
		}
		d.Restart()
		require.Zero(t, d.Capacity("default"))
		rig.RequireCode(t, d.Plan(rig.Block, 4*mib).Create(), codes.ResourceExhausted, "metadata area is full", "--metadatasize")
		v.Grow(8 * mib)

		for _, step := range [][2]int{{4, 1000}, {1, 500}, {1, 60}} {
			for addTags(step[0], step[1]) == nil {
				continue
			}
		}
		_, err := v.Expand(12 * mib)
		rig.RequireCode(t, err, codes.OutOfRange, "metadata area is full")
		require.NoError(t, v.Delete())
		rig.Eventually(t, "the volume is gone", func() bool { return len(pool.Stored(t)) == 0 })
	})
}

// The driver's image has no modprobe, and its lvm would need one.
func TestSnapshotTargetIsLoaded(t *testing.T) {
	lab.Run(t, "thick-lvm", lab.Disposable, func(t *testing.T) {
		pool := rig.ThickLVM.NewPool(t, 64*mib)
		rig.Run(t, "modprobe", "--remove", "dm_snapshot")
		rig.Start(t, pool)
		require.DirExists(t, "/sys/module/dm_snapshot")
	})
}

func TestCloneOfTheGroupsDiskIsNeverWrittenToByGuess(t *testing.T) {
	onLVM(t, rig.ThickLVM, 64*mib, func(t *testing.T, pool *rig.Pool) {
		clone := rig.Disk(t, pool.Dir, pool.DiskSize(64*mib))
		rig.Run(t, "dd", "if="+pool.Devices[0], "of="+clone, "bs=1M", "count=1", "conv=fsync")
		require.ErrorContains(t, rig.Start(t, pool).Plan(rig.Block, 4*mib).Create(), "duplicate")
	})
}
