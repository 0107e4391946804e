package socket

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

var calls = []string{"create", "stage", "publish", "stats", "grow", "snapshot", "unpublish", "unstage", "delete"}

// loopRemoval outlasts the kernel's freeing of the loop device that a snapshot borrowed, which an unmount would wait for.
const loopRemoval = 60 * time.Millisecond

// life holds the times of each of calls.
type life []bench.Samples

// time takes the steps as calls, from the named one on.
func (l *life) time(first string, steps ...func()) {
	if *l == nil {
		*l = make(life, len(calls))
	}
	times := (*l)[slices.Index(calls, first):]
	for i, step := range steps {
		times[i].Time(step)
	}
}

// throughSocket takes a new volume through its life. It doubles on the way.
func (l *life) throughSocket(b *testing.B, d *rig.Driver, filesystem string, bytes int64) {
	b.Helper()
	v, free := d.Plan(filesystem, bytes), d.Capacity("default")
	snapshot := v.PlanSnapshot()
	must := func(call func() error) func() { return func() { require.NoError(b, call()) } }
	l.time("create", must(v.Create), must(v.Stage), must(v.Publish), func() { rig.Must(v.Stats())(b) }, func() { v.Grow(2 * bytes) }, must(snapshot.Finish))
	time.Sleep(loopRemoval)
	// Thick LVM goes on to wipe its temporary snapshot, which is no part of the next calls.
	awaitCapacity(b, d, free-2*v.Size)
	l.time("unpublish", must(v.Unpublish), must(v.Unstage), must(v.Delete))
	require.NoError(b, snapshot.Delete())
	awaitCapacity(b, d, free)
}

// withTools does the same as a person would, with each tool's defaults.
func (l *life) withTools(b *testing.B, pool *rig.Pool, filesystem string, bytes int64) {
	b.Helper()
	dir := rig.Dir(b)
	image, staging, target := pool.Dir+"/plain", dir+"/staging", dir+"/target"
	if pool.LVM {
		image = "/dev/" + pool.Group + "/plain"
	}
	device, copied := image, image+"-copy"
	run := func(args ...string) func() { return func() { rig.Run(b, args...) } }
	allocate := func(name string, bytes int64) {
		if pool.Thin {
			pool.Run(b, "lvcreate", "--yes", "--name", name, "--virtualsize", fmt.Sprint(bytes, "b"), "--thinpool", rig.ThinPool, pool.Group)
		} else {
			pool.Run(b, "lvcreate", "--yes", "--name", name, "--size", fmt.Sprint(bytes, "b"), pool.Group)
		}
	}
	remove := func(path string) {
		if pool.LVM {
			pool.Run(b, "lvremove", "--yes", path)
		} else {
			rig.Run(b, "rm", path)
		}
	}
	l.time("create", func() {
		if pool.LVM {
			allocate("plain", bytes)
		} else {
			sizeImage(b, pool, image, bytes)
		}
		rig.Run(b, "mkfs."+filesystem, "-q", image)
	}, func() {
		if !pool.LVM {
			device = rig.Run(b, "losetup", "--find", "--show", "--direct-io=on", image)
		}
		rig.Run(b, "mount", "-o", "X-mount.mkdir", device, staging)
	}, run("mount", "--bind", "-o", "X-mount.mkdir", staging, target), run("stat", "--file-system", target), func() {
		growWithTools(b, pool, filesystem, image, device, staging, 2*bytes)
	}, func() {
		switch {
		case !pool.LVM:
			rig.Run(b, "fsfreeze", "--freeze", staging)
			rig.Run(b, "cp", "--sparse=always", image, copied)
			rig.Run(b, "fsfreeze", "--unfreeze", staging)
			rig.Run(b, "sync", copied)
		case pool.Thin:
			pool.Run(b, "lvcreate", "--snapshot", "--name", "plain-copy", image)
		default:
			allocate("plain-copy", 2*bytes)
			pool.Run(b, "lvcreate", "--snapshot", "--extents", "100%ORIGIN", "--name", "plain-held", image)
			rig.Run(b, "dd", "if="+image+"-held", "of="+copied, "bs=1M", "iflag=direct", "oflag=direct", "conv=fsync")
			remove(image + "-held")
		}
	})
	time.Sleep(loopRemoval)
	l.time("unpublish", run("umount", target), func() {
		if rig.Run(b, "umount", staging); !pool.LVM {
			rig.Run(b, "losetup", "--detach", device)
		}
	}, func() { remove(image) })
	remove(copied)
}

func sizeImage(b *testing.B, pool *rig.Pool, image string, bytes int64) {
	b.Helper()
	if pool.Thin {
		rig.Run(b, "truncate", "--size", fmt.Sprint(bytes), image)
	} else {
		rig.Run(b, "fallocate", "--length", fmt.Sprint(bytes), image)
	}
}

// BenchmarkCalls gives, for each call, the driver's median and its ratio to the bare tools'.
func BenchmarkCalls(b *testing.B) {
	for _, kind := range rig.Kinds {
		for _, filesystem := range []string{rig.Ext4, rig.XFS} {
			lab.Run(b, kind.Name+"/"+filesystem, kind.Need(filesystem), func(b *testing.B) {
				pool, sizes := newPool(b, kind, 16*size.GiB), []int64{300 * size.MiB}
				if kind.Thin {
					pool, sizes = pool.With("overcommit=1000"), append(sizes, size.TiB/2)
				}
				d := rig.Start(b, pool)
				for _, bytes := range sizes {
					var ours, theirs life
					for range map[bool]int{true: 5, false: 21}[lab.InGuest()] {
						ours.throughSocket(b, d, filesystem, bytes)
						theirs.withTools(b, pool, filesystem, bytes)
					}
					var start bench.Samples
					for range 3 {
						d.Kill()
						start.Time(func() { d.Start() })
					}
					fmt.Printf("| %s, %s, %s | %s |", kind.Name, filesystem, size.Format(bytes), place())
					for i := range calls {
						fmt.Printf(" %s (%s) |", ours[i].Median(), bench.Ratio(ours[i], theirs[i]))
					}
					fmt.Printf(" %s |\n", start.Median())
				}
			})
		}
	}
}
