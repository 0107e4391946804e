// Package standalone tests the real driver process over its socket, on real devices.
package standalone

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Driver) }

const (
	mib = size.MiB
	gib = size.GiB
)

var filesystems = []string{rig.Ext4, rig.XFS}

// eachPair runs body for the 8 pairs of pool kind and filesystem.
func eachPair(t *testing.T, body func(t *testing.T, kind rig.Kind, filesystem string)) {
	t.Helper()
	for _, kind := range rig.Kinds {
		for _, filesystem := range filesystems {
			lab.Run(t, kind.Name+"/"+filesystem, kind.Need(filesystem), func(t *testing.T) { body(t, kind, filesystem) })
		}
	}
}

func eachKind(t *testing.T, body func(t *testing.T, kind rig.Kind)) {
	t.Helper()
	for _, kind := range rig.Kinds {
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) { body(t, kind) })
	}
}

// onLoop runs body with a thick loop pool, for what does not depend on the kind of pool.
func onLoop(t *testing.T, contents []string, body func(t *testing.T, d *rig.Driver, content string)) {
	t.Helper()
	for _, content := range contents {
		lab.Run(t, content, rig.ThickLoop.Need(content), func(t *testing.T) {
			body(t, rig.Start(t, rig.ThickLoop.NewPool(t, 8*gib)), content)
		})
	}
}

func TestGrowth(t *testing.T) {
	eachPair(t, func(t *testing.T, kind rig.Kind, filesystem string) {
		d := rig.Start(t, kind.NewPool(t, 400*gib))
		t.Run("one-step", func(t *testing.T) { growInEveryState(t, d.For(t), filesystem) })
		t.Run("thousandfold", func(t *testing.T) { growAThousandfold(t, d.For(t), filesystem) })
		d.Args = append(d.Args, "--expansion", "two-phase")
		d.Restart()
		t.Run("two-phase", func(t *testing.T) { growInTwoPhases(t, d.For(t), filesystem) })
	})
}

func growInEveryState(t *testing.T, d *rig.Driver, filesystem string) {
	v := d.Create(filesystem, 320*mib).Mount()
	v.RequireSeen()
	readOnly := v.Target + " read-only"
	require.NoError(t, v.PublishAt(readOnly, true))

	fill(t, filepath.Join(v.Target, "filler"))
	v.Grow(500 * mib)
	v.RequireSeen()

	writer := rig.StartWriter(t, v.DataPath())
	for _, bytes := range []int64{500*mib + 1, 1_000_000_000, 1536*mib + 12345} {
		before := v.Seen()
		commands := d.Commands(func() { v.Grow(bytes) })
		v.RequireSeen()
		require.Greater(t, v.Seen(), before)
		require.GreaterOrEqual(t, rig.Length(t, v.Path()), bytes)
		requireOnly(t, d.Pool.Kind, commands)
		writer.Advance()
	}
	records := writer.Stop()
	rig.RequireRecords(t, v.DataPath(), records)

	require.NoError(t, v.Unpublish())
	v.Target = readOnly
	v.Grow(2 * gib)
	v.RequireSeen()
	v.Unmount()
	v.Fsck()

	requireOnly(t, d.Pool.Kind, d.Commands(func() { v.Grow(3 * gib) }))
	require.Equal(t, 3*gib, v.SuperblockSize(), "it must be grown before anyone stages it")
	v.Fsck()
	d.RequireNothingHeld()
	v.Mount().RequireSeen()
	rig.RequireRecords(t, v.DataPath(), records)
	v.Unmount()
}

// requireOnly checks that a growth ran no command on loop, and one on LVM.
func requireOnly(t *testing.T, kind rig.Kind, commands []string) {
	t.Helper()
	var changes []string
	for _, command := range commands {
		// The periodic refresh may fall into any interval.
		if command != "lvm fullreport" {
			changes = append(changes, command)
		}
	}
	require.LessOrEqual(t, len(commands)-len(changes), 1)
	if kind.LVM {
		require.Equal(t, []string{"lvm lvextend"}, changes)
	} else {
		require.Empty(t, commands)
	}
}

func growInTwoPhases(t *testing.T, d *rig.Driver, filesystem string) {
	v := d.Create(filesystem, 320*mib).Mount()
	writer := rig.StartWriter(t, v.DataPath())
	before := v.Seen()
	pending, err := v.Expand(gib)
	require.NoError(t, err)
	require.True(t, pending)
	require.Equal(t, before, v.Seen(), "the first phase leaves the filesystem alone")
	require.Equal(t, gib, rig.Length(t, v.Path()))
	for range 2 {
		require.NoError(t, v.NodeExpand())
		v.RequireSeen()
	}
	writer.Advance()
	records := writer.Stop()
	v.Unmount()
	v.Fsck()

	pending, err = v.Expand(2 * gib)
	require.NoError(t, err)
	require.True(t, pending)
	require.Equal(t, gib, v.SuperblockSize())
	v.Mount().RequireSeen()
	require.NoError(t, v.NodeExpand())
	rig.RequireRecords(t, v.DataPath(), records)
	v.Unmount()
	v.Fsck()
}

func growAThousandfold(t *testing.T, d *rig.Driver, filesystem string) {
	v := d.Create(filesystem, map[string]int64{rig.Ext4: 20 * mib, rig.XFS: 300 * mib}[filesystem]).Mount()
	rig.WriteRecords(t, v.DataPath(), 256)
	require.EqualValues(t, 4096, rig.Statfs(t, v.Target).Bsize)
	v.Grow(1000 * v.Size)
	v.RequireSeen()
	rig.RequireRecords(t, v.DataPath(), 256)
	v.Unmount()
	v.Fsck()
}

// fill takes every free block of a filesystem.
func fill(t *testing.T, path string) {
	t.Helper()
	file, err := os.Create(path)
	require.NoError(t, err)
	defer file.Close()
	for chunk, end := 64*mib, int64(0); chunk >= 4096; {
		if err := unix.Fallocate(int(file.Fd()), 0, end, chunk); err == nil {
			end += chunk
		} else {
			require.ErrorIs(t, err, unix.ENOSPC)
			chunk /= 4
		}
	}
	require.ErrorIs(t, os.WriteFile(path+"-more", make([]byte, mib), 0o600), unix.ENOSPC)
}

func TestBlockVolumeGrowsWhileHeldOpen(t *testing.T) {
	eachKind(t, func(t *testing.T, kind rig.Kind) {
		d := rig.Start(t, kind.NewPool(t, 4*gib))
		v := d.Create(rig.Block, 64*mib).Mount()
		readOnly := v.Target + " read-only"
		require.NoError(t, v.PublishAt(readOnly, true))
		reader, err := os.Open(readOnly)
		require.NoError(t, err)
		writer := rig.StartWriter(t, v.Target)

		for _, bytes := range []int64{64*mib + 1, gib} {
			v.Grow(bytes)
			v.RequireSeen()
			seenByReader, err := reader.Seek(0, io.SeekEnd)
			require.NoError(t, err)
			require.Equal(t, v.Seen(), seenByReader)
			writer.Advance()
		}
		records := writer.Stop()
		require.NoError(t, reader.Close())
		rig.RequireRecords(t, readOnly, records)
		requireWriteFails(t, readOnly)

		// The read-only view must be found again by a driver that did not make it.
		d.Restart()
		v.Grow(2 * gib)
		require.Equal(t, 2*gib, rig.Length(t, readOnly))
		require.NoError(t, v.UnpublishAt(readOnly))
		v.Unmount()
		d.RequireNothingHeld()

		v.Grow(3 * gib)
		v.Mount().RequireSeen()
		rig.RequireRecords(t, v.Target, records)
		v.Unmount()
	})
}

func TestTenantsOwnFilesystemIsLeftAlone(t *testing.T) {
	onLoop(t, []string{rig.Block}, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Create(content, 16*mib).Mount()
		rig.Run(t, "mkfs.ext4", "-q", v.Target)
		v.Unmount()
		before, err := os.ReadFile(v.Path())
		require.NoError(t, err)

		v.Grow(32 * mib)
		require.NoError(t, v.Mount().NodeExpand())
		v.Unmount()
		v.Capability = rig.Capability(rig.Ext4)
		rig.RequireCode(t, v.Stage(), codes.FailedPrecondition, "block volume")

		after, err := os.ReadFile(v.Path())
		require.NoError(t, err)
		require.True(t, string(after) == string(before)+string(make([]byte, 16*mib)), "the volume's bytes changed")
	})
}

func TestGrowthThatDoesNotFitChangesNothing(t *testing.T) {
	eachKind(t, func(t *testing.T, kind rig.Kind) {
		d := rig.Start(t, kind.NewPool(t, 1000*mib))
		rig.RequireCode(t, d.Plan(rig.XFS, 904*mib).Create(), codes.ResourceExhausted, "the largest size that fits is 900Mi", "growth-reserve")
		require.Empty(t, d.Pool.Stored(t))

		v := d.Create(rig.XFS, 400*mib).Mount()
		require.Equal(t, 500*mib, d.Capacity("default"))
		_, err := v.Expand(1000*mib + 1)
		rig.RequireCode(t, err, codes.OutOfRange, `pool "default"`, `node "node-a"`, "the largest size that fits is 1000Mi")
		require.Equal(t, 400*mib, rig.Length(t, v.Path()))
		require.Equal(t, 500*mib, d.Capacity("default"))

		v.Grow(1000 * mib)
		v.RequireSeen()
		require.Zero(t, d.Capacity("default"))
		require.NoError(t, v.Create(), "a repeated create needs no space")

		v.Grow(300 * mib)
		require.Equal(t, 1000*mib, rig.Length(t, v.Path()), "a lower request changes nothing")
	})
}

func TestRemainderTooSmallForAGroupCountsAsGrown(t *testing.T) {
	onLoop(t, []string{rig.Ext4}, func(t *testing.T, d *rig.Driver, content string) {
		v := d.Create(content, 128*mib).Mount()
		for extra := range int64(5) {
			v.Grow(128*mib + extra*mib + 1)
			require.NoError(t, v.NodeExpand())
		}
		v.Unmount()
		require.Equal(t, 133*mib, v.SuperblockSize())
		v.Fsck()
	})
}

func TestGrowthPastTheFilesystemsLimitIsRefused(t *testing.T) {
	for filesystem, limit := range map[string]string{rig.Ext4: "65535Gi", rig.XFS: "18176Gi"} {
		lab.Run(t, filesystem, 0, func(t *testing.T) {
			v := rig.Start(t, rig.ThinLoop.NewPool(t, size.TiB).With("overcommit=100")).Create(filesystem, 300*mib)
			_, err := v.Expand(70 * size.TiB)
			rig.RequireCode(t, err, codes.OutOfRange, "at most "+limit)
			require.Equal(t, 300*mib, rig.Length(t, v.Path()))
		})
	}
}

func TestVolumeStagedReadOnlyGrowsAtItsNextStage(t *testing.T) {
	onLoop(t, filesystems, func(t *testing.T, d *rig.Driver, filesystem string) {
		v := d.Create(filesystem, 320*mib)
		v.Capability = rig.Capability(filesystem, "ro")
		before := v.Mount().Seen()
		requireWriteFails(t, v.DataPath())
		pending, err := v.Expand(gib)
		require.NoError(t, err)
		require.True(t, pending)
		rig.RequireCode(t, v.NodeExpand(), codes.FailedPrecondition, "read-only")
		require.Equal(t, before, v.Seen())

		v.Unmount()
		v.Mount().RequireSeen()
		require.NoError(t, v.NodeExpand())
		requireWriteFails(t, v.DataPath())
	})
}

func TestThickLoopVolumeStaysAllocated(t *testing.T) {
	onLoop(t, filesystems, func(t *testing.T, d *rig.Driver, filesystem string) {
		v := d.Plan(filesystem, 1025*mib)
		v.Capability = rig.Capability(filesystem, "discard")
		if filesystem == rig.Ext4 {
			// No pause between the inode tables that ext4 zeroes in the background.
			v.Capability = rig.Capability(filesystem, "discard", "init_itable=0")
		}
		require.NoError(t, v.Create())
		require.GreaterOrEqual(t, allocated(t, v.Path()), v.Size, "after mkfs")
		v.Mount().Grow(2 * gib)
		requireAllocated := func(when string) {
			// An old kernel makes the holes, and the driver takes them back.
			rig.Eventually(t, "the image is whole "+when, func() bool { return allocated(t, v.Path()) >= v.Size })
		}
		requireAllocated("after growth")

		rig.WriteRecords(t, v.DataPath(), 1024)
		require.NoError(t, os.Remove(v.DataPath()))
		_, err := lab.Command(t.Context(), "fstrim", v.Target)
		if kernelRefusesDiscards(t) {
			require.ErrorContains(t, err, "not supported")
			require.GreaterOrEqual(t, allocated(t, v.Path()), v.Size)
		}
		if filesystem == rig.Ext4 {
			rig.Eventually(t, "ext4 has zeroed its inode tables", func() bool { return inodeTablesZeroed(t, v) })
		}
		v.Unmount()
		requireAllocated("after fstrim")
	})
}

func TestThinLoopVolumeGivesSpaceBack(t *testing.T) {
	lab.Run(t, "xfs", 0, func(t *testing.T) {
		v := rig.Start(t, rig.ThinLoop.NewPool(t, 4*gib)).Create(rig.XFS, gib).Mount()
		rig.WriteRecords(t, v.DataPath(), 8192)
		written := allocated(t, v.Path())
		require.Less(t, written, 200*mib)
		require.NoError(t, os.Remove(v.DataPath()))
		v.Unmount()
		rig.Run(t, "fstrim", v.Mount().Target)
		require.Less(t, allocated(t, v.Path()), written-30*mib)
	})
}
