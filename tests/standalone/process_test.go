package standalone

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// requireRefusal checks that the driver stops at once, with one line that holds each phrase.
func requireRefusal(t *testing.T, d *rig.Driver, phrases ...string) {
	t.Helper()
	require.False(t, d.TryStart(), "the driver started")
	require.Equal(t, 1, d.Signal(0))
	var said []string
	for line := range strings.Lines(d.Log()) {
		if !strings.Contains(line, "level=DEBUG") {
			said = append(said, line)
		}
	}
	require.Len(t, said, 1)
	for _, phrase := range phrases {
		require.Contains(t, said[0], phrase)
	}
}

func TestStartUpChecks(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		pool := rig.ThickLoop.NewPool(t, gib)
		requireRefusal(t, rig.NewDriver(t, nil), "no pool", "--pool")
		requireRefusal(t, rig.NewDriver(t, pool.With("resrve=1Gi")), `did you mean "reserve"`)
		requireRefusal(t, rig.NewDriver(t, rig.ThickLoop.LoopPool(pool.Dir+"/absent")), "does not exist", "create it")
		requireRefusal(t, rig.NewDriver(t, pool, "--expansion", "never"), "one-step or two-phase")
		requireRefusal(t, rig.NewDriver(t, pool, "--endpoint", "tcp://localhost:1"), "unix://")
		requireRefusal(t, rig.NewDriver(t, pool, "--node-id", " "), "--node-id")
		requireRefusal(t, rig.NewDriver(t, pool, "--pool", "name=twin,"+pool.Settings), "another pool")

		d := rig.NewDriver(t, pool)
		d.Env = []string{"PATH=" + d.Dir}
		requireRefusal(t, d, "mkfs.ext4", "e2fsprogs")
		d = rig.NewDriver(t, pool)
		without(d, "sys_admin")
		requireRefusal(t, d, "CAP_SYS_ADMIN", "root")

		d = rig.Start(t, pool)
		requireRefusal(t, rig.NewDriver(t, pool), "another process", "stop it")
		requireRefusal(t, rig.NewDriver(t, rig.ThickLoop.NewPool(t, gib), "--endpoint", d.Endpoint()), "another process serves")
		d.Create(rig.Block, mib)
	})
}

func TestThickPoolIsRefusedWhereNothingCanBeReserved(t *testing.T) {
	lab.Run(t, "ext2", 0, func(t *testing.T) {
		dir := rig.HostFilesystem(t, "ext2", 2*gib)
		requireRefusal(t, rig.NewDriver(t, rig.ThickLoop.LoopPool(dir)), "thin=true", "LVM")
		rig.Start(t, rig.ThinLoop.LoopPool(dir)).Create(rig.Block, mib).Mount()
	})
}

// gateMkfs makes the driver's mkfs.ext4 wait. It returns a wait for mkfs to begin, and the way to let it go on.
func gateMkfs(t *testing.T, d *rig.Driver) (began, release func()) {
	t.Helper()
	mkfs, err := exec.LookPath("mkfs.ext4")
	require.NoError(t, err)
	gate := filepath.Join(d.Dir, "gate")
	script := fmt.Sprintf("#!/bin/sh\n: >%[1]s\nwhile [ -e %[1]s ]; do sleep 0.02; done\nexec %[2]s \"$@\"\n", gate, mkfs)
	require.NoError(t, os.WriteFile(filepath.Join(d.Dir, "mkfs.ext4"), []byte(script), 0o700))
	d.Env = []string{"PATH=" + d.Dir + ":" + os.Getenv("PATH")}
	return func() { rig.Eventually(t, "mkfs runs", func() bool { _, err := os.Stat(gate); return err == nil }) },
		func() { require.NoError(t, os.Remove(gate)) }
}

func TestSlowCall(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.NewDriver(t, rig.ThickLoop.NewPool(t, gib))
		began, release := gateMkfs(t, d)
		d.Start()
		results := make(chan error)

		// It outlives its caller, turns a second caller away, and delays no other volume.
		v := d.Plan(rig.Ext4, 16*mib)
		impatient := *v
		ctx, cancel := context.WithCancel(t.Context())
		impatient.Context = ctx
		go func() { results <- impatient.Create() }()
		began()
		cancel()
		rig.RequireCode(t, <-results, codes.Canceled)
		rig.RequireCode(t, v.Create(), codes.Aborted)
		d.Create(rig.XFS, 300*mib).Mount().Grow(400 * mib)
		require.Len(t, listed(t, d, 0), 1)
		release()
		rig.Eventually(t, "the create ends", func() bool { return v.Create() == nil })

		// SIGTERM lets it finish.
		v = d.Plan(rig.Ext4, 16*mib)
		go func() { results <- v.Create() }()
		began()
		exit := make(chan int)
		go func() { exit <- d.Signal(syscall.SIGTERM) }()
		rig.Eventually(t, "the socket is gone", func() bool { _, err := os.Stat(d.Dir + "/csi.sock"); return err != nil })
		release()
		require.NoError(t, <-results)
		require.Zero(t, <-exit)
		v.Fsck()
	})
}

func listed(t *testing.T, d *rig.Driver, perPage int32) (ids []string) {
	t.Helper()
	for request := (&csi.ListVolumesRequest{MaxEntries: perPage}); ; {
		response, err := d.ListVolumes(t.Context(), request)
		require.NoError(t, err)
		for _, entry := range response.GetEntries() {
			ids = append(ids, entry.GetVolume().GetVolumeId())
		}
		if request.StartingToken = response.GetNextToken(); request.GetStartingToken() == "" {
			return ids
		}
	}
}

func TestNamesIdsAndLogs(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ThickLoop.NewPool(t, gib))
		var ids []string
		for _, name := range []string{"../../etc", "-rf", "a b\n$(c)", "Ünï", strings.Repeat("n", 128)} {
			request := d.Plan(rig.Block, 1_000_000).CreateRequest()
			request.Name, request.Secrets = name, map[string]string{"password": "s3cret"}
			created, err := d.CreateVolume(t.Context(), request)
			require.NoError(t, err)
			id := created.GetVolume().GetVolumeId()
			require.LessOrEqual(t, len(id), 128)
			got, err := d.ControllerGetVolume(t.Context(), &csi.ControllerGetVolumeRequest{VolumeId: id})
			require.NoError(t, err)
			require.Equal(t, mib, got.GetVolume().GetCapacityBytes())
			require.Equal(t, "node-a", got.GetVolume().GetAccessibleTopology()[0].GetSegments()["headroom-csi.io/node"])
			ids = append(ids, id)
		}
		require.ElementsMatch(t, ids, listed(t, d, 2))

		v := d.Plan(rig.Block, 0)
		v.ID = ids[0]
		v.Grow(2 * mib)
		require.Regexp(t, `msg="grew volume" volume=`+v.ID+` .*from=1048576 to=2097152 .*duration=`, d.Log())
		require.NotContains(t, d.Log(), "s3cret")
		require.Less(t, d.Resident(), 40*mib)

		for id, code := range map[string]codes.Code{
			"../nonsense":                       codes.NotFound,
			v.ID[:53] + strings.Repeat("0", 32): codes.NotFound,
			// Its pool may be on a disk that is away.
			v.ID[:20] + strings.Repeat("0", 32) + v.ID[52:]: codes.Unavailable,
		} {
			v.ID = id
			_, err := v.Expand(gib)
			rig.RequireCode(t, err, code)
			rig.RequireCode(t, v.Stage(), code)
			rig.RequireCode(t, v.Delete(), map[codes.Code]codes.Code{codes.NotFound: codes.OK, codes.Unavailable: codes.Unavailable}[code])
		}
	})
}

func TestCapacityAsTheProvisionerAsks(t *testing.T) {
	lab.Run(t, "loop", 0, func(t *testing.T) {
		d := rig.Start(t, rig.ThickLoop.NewPool(t, 200*mib))
		placeholder := &csi.VolumeCapability{AccessType: &csi.VolumeCapability_Mount{}, AccessMode: &csi.VolumeCapability_AccessMode{}}
		for _, c := range []struct {
			node, pool, filesystem string
			want                   int64
		}{{"node-a", "", "EXT4", 180 * mib}, {"node-b", "", "", 0}, {"node-a", "absent", "", 0}, {"node-a", "", "xfs", 0}} {
			response, err := d.GetCapacity(t.Context(), &csi.GetCapacityRequest{
				VolumeCapabilities: []*csi.VolumeCapability{placeholder},
				Parameters:         map[string]string{"pool": c.pool, "csi.storage.k8s.io/fstype": c.filesystem, "csi.storage.k8s.io/other": "x"},
				AccessibleTopology: &csi.Topology{Segments: map[string]string{"headroom-csi.io/node": c.node}},
			})
			require.NoError(t, err)
			require.Equal(t, c.want, response.GetAvailableCapacity(), "%v", c)
			require.Equal(t, c.want, response.GetMaximumVolumeSize().GetValue())
		}
		request := d.Plan(rig.XFS, 100*mib).CreateRequest()
		request.CapacityRange.LimitBytes = 200 * mib
		_, err := d.CreateVolume(t.Context(), request)
		rig.RequireCode(t, err, codes.OutOfRange, "300Mi")
	})
}
