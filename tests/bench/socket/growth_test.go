// Package socket times the driver over its socket, beside the bare tools.
package socket

import (
	"fmt"
	"testing"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Driver) }

func place() string {
	if lab.InGuest() {
		return "guest"
	}
	return "host"
}

// newPool keeps a loop pool off the lab's scratch filesystem, which on the host is a loop device itself.
// The kinds on ext4 expect the host's own disk to have no reflinks.
func newPool(b *testing.B, kind rig.Kind, bytes int64) *rig.Pool {
	b.Helper()
	if kind.LVM || lab.InGuest() || kind.Host == rig.XFS {
		return kind.NewPool(b, bytes)
	}
	return kind.LoopPool(rig.DirIn(b, lab.Shared()))
}

// BenchmarkGrowth grows two like volumes by turns: one over the socket, and one with the bare tools.
func BenchmarkGrowth(b *testing.B) {
	const rounds, step = 21, 256 * size.MiB
	for _, kind := range rig.Kinds {
		for _, filesystem := range []string{rig.Ext4, rig.XFS} {
			lab.Run(b, kind.Name+"/"+filesystem, kind.Need(filesystem), func(b *testing.B) {
				d := rig.Start(b, newPool(b, kind, 16*size.GiB))
				ours, theirs := d.Create(filesystem, size.GiB).Mount(), d.Create(filesystem, size.GiB).Mount()
				device := rig.Run(b, "findmnt", "--noheadings", "--output", "SOURCE", theirs.Staging)
				var driver, tools bench.Samples
				for range rounds {
					driver.Time(func() { ours.Grow(ours.Size + step) })
					theirs.Size += step
					tools.Time(func() { growWithTools(b, d.Pool, filesystem, theirs.Path(), device, theirs.Staging, theirs.Size) })
					ours.RequireSeen()
					theirs.RequireSeen()
				}
				bench.Compare(kind.Name+", "+filesystem+" | "+place(), driver, tools)
			})
		}
	}
}

func growWithTools(b *testing.B, pool *rig.Pool, filesystem, image, device, mounted string, bytes int64) {
	b.Helper()
	if pool.LVM {
		pool.Run(b, "lvextend", "--resizefs", "--size", fmt.Sprint(bytes, "b"), image)
		return
	}
	sizeImage(b, pool, image, bytes)
	rig.Run(b, "losetup", "--set-capacity", device)
	if filesystem == rig.XFS {
		rig.Run(b, "xfs_growfs", mounted)
	} else {
		rig.Run(b, "resize2fs", device)
	}
}

func BenchmarkIdleMemory(b *testing.B) {
	lab.Run(b, "loop", 0, func(b *testing.B) {
		d := rig.Start(b, newPool(b, rig.ThickLoop, size.GiB))
		d.Create(rig.XFS, 300*size.MiB).Mount().Grow(400 * size.MiB)
		fmt.Printf("| resident after serving one volume | %.1f MiB |\n", float64(d.Resident())/float64(size.MiB))
	})
}
