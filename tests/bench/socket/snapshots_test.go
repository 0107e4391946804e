package socket

import (
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// fill writes bytes that are not zero, in pieces of 256 KiB, from the start on or in a shuffled order.
func fill(b *testing.B, path string, bytes int64, shuffled bool) {
	b.Helper()
	const piece = 256 * size.KiB
	file := rig.Must(os.OpenFile(path, os.O_WRONLY|os.O_CREATE|unix.O_DIRECT, 0o600))(b)
	defer file.Close()
	// A device refuses that, and needs none.
	_ = unix.Fallocate(int(file.Fd()), 0, 0, bytes)
	require.NoError(b, blocks.WithBuffer(func(buffer []byte) error {
		_, _ = rand.NewChaCha8([32]byte{}).Read(buffer)
		for i, elsewhere := range rand.New(rand.NewPCG(1, 1)).Perm(int(bytes / piece)) {
			if shuffled {
				i = elsewhere
			}
			rig.Must(file.WriteAt(buffer[:piece], int64(i)*piece))(b)
		}
		return file.Sync()
	}))
}

func awaitCapacity(b *testing.B, d *rig.Driver, bytes int64) {
	b.Helper()
	rig.Eventually(b, "the space is back", func() bool { return !d.Pool.LVM || d.Capacity("default") >= bytes })
}

// BenchmarkSnapshotPause gives the longest that a writer's fsync took, from the call until the snapshot was ready.
func BenchmarkSnapshotPause(b *testing.B) {
	for _, kind := range rig.CopyKinds {
		for _, data := range []int64{size.GiB, 10 * size.GiB} {
			lab.Run(b, kind.Name+"/"+size.Format(data), kind.Need(), func(b *testing.B) {
				d := rig.Start(b, newPool(b, kind, 48*size.GiB), "--freeze-limit", "5m")
				v := d.Create(rig.Ext4, data+size.GiB).Mount()
				fill(b, v.Target+"/bulk", data, kind == rig.ReflinkLoop)
				extents, free := "", d.Capacity("default")
				if kind.Host == rig.XFS {
					_, extents, _ = strings.Cut(strings.TrimSuffix(rig.Run(b, "filefrag", v.Path()), " found"), ": ")
				}
				writer := rig.StartWriter(b, v.DataPath())
				var pauses, fixed, ready bench.Samples
				for range 3 {
					time.Sleep(time.Second)
					snapshot := v.PlanSnapshot()
					writer.Longest()
					ready.Time(func() {
						fixed.Time(func() { require.NoError(b, snapshot.Take()) })
						for !snapshot.Last.GetReadyToUse() {
							require.NoError(b, snapshot.Take())
						}
					})
					writer.Advance()
					pauses = append(pauses, writer.Longest())
					require.NoError(b, snapshot.Delete())
					awaitCapacity(b, d, free)
				}
				bench.Row(kind.Name, place(), size.Format(data), extents, pauses, fixed, ready)
			})
		}
	}
}

// BenchmarkSparseCopy restores a snapshot that holds 1 GiB into another pool, from a volume of 2 GiB and of 100 GiB.
func BenchmarkSparseCopy(b *testing.B) {
	for _, kind := range []rig.Kind{rig.ThinFreezeLoop, rig.ReflinkLoop, rig.ThickLVM, rig.ThinLVM} {
		for _, content := range []string{rig.Ext4, rig.XFS, rig.Block} {
			if kind == rig.ThickLVM && content == rig.Block {
				continue // Nothing knows which of those blocks are used.
			}
			lab.Run(b, kind.Name+"/"+content, kind.Need(), func(b *testing.B) {
				if !kind.LVM {
					kind.Thin = true
				}
				other := newPool(b, rig.ThinLoop, size.TiB).With("overcommit=100")
				source := newPool(b, kind, 400*size.GiB)
				if !kind.LVM {
					source = source.With("overcommit=100")
				}
				d := rig.Start(b, source, "--pool", "name=other,"+other.Settings)
				var taking, restoring [2]bench.Samples
				for i, bytes := range []int64{100 * size.GiB, 2 * size.GiB} {
					v := d.Create(content, bytes).Mount()
					fill(b, v.DataPath(), size.GiB, false)
					v.Unmount()
					for range 3 {
						var snapshot *rig.Snapshot
						free := d.Capacity("default")
						taking[i].Time(func() { snapshot = v.Snapshot() })
						awaitCapacity(b, d, free-bytes)
						restored := snapshot.PlanRestore(bytes).In("other")
						restoring[i].Time(func() { restored.Made() })
						require.NoError(b, restored.Delete())
						require.NoError(b, snapshot.Delete())
						awaitCapacity(b, d, free)
					}
				}
				bench.Compare(strings.Replace(kind.Name, "thick-loop", "thin-loop", 1)+", "+content+", snapshot", taking[0], taking[1])
				bench.Compare(strings.Replace(kind.Name, "thick-loop", "thin-loop", 1)+", "+content+", restore", restoring[0], restoring[1])
			})
		}
	}
}

// BenchmarkLocalCopy clones a 100 GiB volume that holds 1 GiB, by turns with cp. A clone is durable, so cp is also timed with a sync.
func BenchmarkLocalCopy(b *testing.B) {
	for _, content := range []string{rig.Ext4, rig.XFS, rig.Block} {
		lab.Run(b, content, 0, func(b *testing.B) {
			d := rig.Start(b, newPool(b, rig.ThinLoop, size.TiB).With("overcommit=100"))
			v := d.Create(content, 100*size.GiB).Mount()
			fill(b, v.DataPath(), size.GiB, false)
			v.Unmount()
			var ours, copied, synced bench.Samples
			for range 9 {
				rig.Run(b, "sync")
				rig.Run(b, "dd", "if="+v.Path(), "iflag=nocache", "count=0", "status=none")
				clone, path := v.PlanClone(v.Size), d.Pool.Dir+"/copy"
				ours.Time(func() { clone.Made() })
				require.NoError(b, clone.Delete())
				rig.Run(b, "sync")
				synced.Time(func() {
					copied.Time(func() { rig.Run(b, "cp", "--sparse=always", "--reflink=never", v.Path(), path) })
					rig.Run(b, "sync", path)
				})
				require.NoError(b, os.Remove(path))
			}
			bench.Row(content, ours, copied, bench.Ratio(ours, copied), synced, bench.Ratio(ours, synced))
		})
	}
}
