package crash

import (
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

type sum = [sha256.Size]byte

// brim is the model of a pool: what each volume and each snapshot must hold.
type brim struct {
	*testing.T
	d         *rig.Driver
	random    *rand.Rand
	largest   int64
	volumes   []*modelled[*rig.Volume]
	snapshots []*modelled[*rig.Snapshot]
}

type modelled[T any] struct {
	it     T
	length int64
	want   sum
}

// TestPoolAtTheBrim fills a pool with volumes, snapshots and clones until it refuses the smallest, and overwrites every block of every volume meanwhile.
func TestPoolAtTheBrim(t *testing.T) {
	thinOnBtrfs := rig.Kind{Name: "thin-loop-on-btrfs", Thin: true, Host: rig.Btrfs}
	for _, kind := range []rig.Kind{rig.FreezeLoop, rig.ThickOnXFS, rig.ThickOnBtrfs, rig.ReflinkLoop, thinOnBtrfs, rig.ThickLVM, rig.ThinLVM} {
		if testing.Short() && (kind.LVM || kind == thinOnBtrfs) {
			continue
		}
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) {
			t.Parallel()
			b := &brim{T: t, random: newRandom(t), largest: 40 * mib}
			if kind.LVM {
				b.d, b.largest = rig.NewDriver(t, kind.NewPool(t, 64*mib).With("growth-reserve=0")), 8*mib
			} else {
				b.d = rig.NewDriver(t, kind.LoopPool(rig.HostFilesystem(t, kind.Host, 320*mib), "reserve=16Mi,growth-reserve=0"))
			}
			if !lab.InGuest() {
				b.d.Binary, b.d.Env = racingDriver.Path(), []string{"GORACE=halt_on_error=1 atexit_sleep_ms=0"}
			}
			b.d.Start()
			rounds := 4
			if testing.Short() || kind.LVM {
				rounds = 2
			}
			for range rounds {
				b.fill()
				b.overwrite(b.volumes...)
				b.check()
				b.deleteSome()
			}
			require.NotContains(t, b.d.Log(), "DATA RACE")
		})
	}
}

func (b *brim) sumOf(path string, length int64) sum {
	file := rig.Must(os.Open(path))(b)
	defer file.Close()
	require.NoError(b, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
	hash := sha256.New()
	rig.Must(io.CopyN(hash, file, length))(b)
	return sum(hash.Sum(nil))
}

// fits reports whether a call worked. The only failure that is allowed is a lack of space.
func (b *brim) fits(err error) bool {
	if status.Code(err) != codes.ResourceExhausted {
		require.NoError(b, err)
	}
	return err == nil
}

func (b *brim) fill() {
	b.add(b.d.Plan(rig.Block, b.largest), nil)
	for refusals := 0; refusals < 4; {
		if !b.addAny() {
			refusals++
		}
	}
	for bytes := b.largest; bytes >= mib; {
		if !b.add(b.d.Plan(rig.Block, bytes), nil) {
			bytes /= 2
		}
	}
	require.Less(b, b.d.Capacity("default"), 4*mib)
	b.Logf("full with %d volumes and %d snapshots", len(b.volumes), len(b.snapshots))
}

func (b *brim) addAny() bool {
	source := b.volumes[b.random.IntN(len(b.volumes))]
	switch choice := b.random.IntN(6); {
	case choice == 0:
		return b.add(b.d.Plan(rig.Block, 1+b.random.Int64N(b.largest)), nil)
	case choice == 1 && len(b.snapshots) > 0:
		from := b.snapshots[b.random.IntN(len(b.snapshots))]
		return b.add(from.it.PlanRestore(from.length), &from.want)
	case choice == 2:
		// On thick LVM, the temporary snapshot of a volume in use may not fit either.
		if b.d.Pool.Kind == rig.ThickLVM {
			source.it.Unmount()
			defer source.it.Mount()
		}
		return b.add(source.it.PlanClone(source.length), &source.want)
	}
	snapshot := &modelled[*rig.Snapshot]{source.it.PlanSnapshot(), source.length, source.want}
	if !b.fits(snapshot.it.Take()) {
		return false
	}
	// It may still be sharing its source's blocks, or being copied out.
	b.overwrite(source)
	require.NoError(b, snapshot.it.Finish())
	b.snapshots = append(b.snapshots, snapshot)
	return true
}

func (b *brim) add(planned *rig.Volume, copyOf *sum) bool {
	if !b.fits(planned.Create()) {
		return false
	}
	v := &modelled[*rig.Volume]{it: planned.Mount(), length: planned.Seen()}
	if copyOf != nil {
		require.Equal(b, *copyOf, b.sumOf(planned.Target, v.length), "the copy of %v", planned.Source)
	}
	b.volumes = append(b.volumes, v)
	b.overwrite(v)
	return true
}

// overwrite writes every block of the volumes, all at once, in a random order and past the cache.
func (b *brim) overwrite(volumes ...*modelled[*rig.Volume]) {
	var writing sync.WaitGroup
	failures := make([]error, len(volumes))
	for i, v := range volumes {
		seed := b.random.Uint64()
		writing.Go(func() { v.want, failures[i] = writeEveryBlock(v.it.Target, v.length, seed) })
	}
	writing.Wait()
	require.NoError(b, errors.Join(failures...))
}

func writeEveryBlock(path string, length int64, seed uint64) (sum, error) {
	const piece = 256 * size.KiB
	random, content := rand.New(rand.NewPCG(seed, 0)), make([]byte, length)
	for offset := int64(0); offset < length; offset += 512 {
		content[offset] = byte(1 + random.IntN(255))
	}
	file, err := os.OpenFile(path, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return sum{}, err
	}
	defer file.Close()
	return sha256.Sum256(content), blocks.WithBuffer(func(aligned []byte) error {
		for _, i := range random.Perm(int(length / piece)) {
			copy(aligned[:piece], content[int64(i)*piece:])
			if _, err := file.WriteAt(aligned[:piece], int64(i)*piece); err != nil {
				return err
			}
		}
		return file.Sync()
	})
}

func (b *brim) check() {
	for _, v := range b.volumes {
		require.Equal(b, v.want, b.sumOf(v.it.Target, v.length))
	}
	for _, s := range b.snapshots {
		require.Equal(b, s.want, b.sumOf(b.d.Pool.PathOf(s.it.ID), s.length))
	}
}

// deleteSome keeps the first volume, so that there is always a source.
func (b *brim) deleteSome() {
	first := b.volumes[0]
	b.volumes = slices.DeleteFunc(b.volumes, func(v *modelled[*rig.Volume]) bool {
		if v == first || b.random.IntN(4) == 0 {
			return false
		}
		v.it.Unmount()
		require.NoError(b, v.it.Delete())
		return true
	})
	b.snapshots = slices.DeleteFunc(b.snapshots, func(s *modelled[*rig.Snapshot]) bool {
		if b.random.IntN(4) == 0 {
			return false
		}
		require.NoError(b, s.it.Delete())
		return true
	})
}
