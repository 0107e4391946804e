package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

func TestRestoreOnAnotherNodeAndPool(t *testing.T) {
	s := scene.New(t)
	// Each source has another content, and goes to the next kind of pool.
	kinds := map[string]struct {
		from, to string
		changes  []scene.ClaimChange
	}{
		"ext4":  {"headroom", "headroom-lvm", nil},
		"xfs":   {s.Class("headroom-lvm", "xfs", scene.XFS), s.Class("headroom-thin", "xfs", scene.XFS), nil},
		"block": {"headroom-thin", "headroom", []scene.ClaimChange{scene.Block}},
	}
	var sources []string
	for name, kind := range kinds {
		sources = append(sources, s.NewClaim(name, kind.from, "1G", kind.changes...))
	}
	pod := s.Run("first", node1, sources...)
	s.Kubectl("exec", pod.Name, "--", "sh", "-ec", "head -c 20000000 /dev/urandom | tee /volumes/ext4/noise >/volumes/xfs/noise")
	checksums := func(pod string) string {
		return s.Kubectl("exec", pod, "--", "md5sum", "/volumes/ext4/noise", "/volumes/xfs/noise")
	}
	sums, written := checksums(pod.Name), pod.Written()
	for _, name := range sources {
		s.NewSnapshot(name, "headroom", name)
	}
	s.AwaitSnapshots(sources...)
	require.Regexp(t, `(?m)^xfs +xfs +node-1 +lvm +956Mi +\w+ +ready$`, plugin(t, s, "status"))
	s.Grow("1500M", sources...)
	pod.RequireSees("1500M")
	pod.RequireUndisturbed()
	pod.Delete()
	s.Kubectl(append([]string{"delete", "pvc"}, sources...)...)

	for name, kind := range kinds {
		s.NewClaim(name, kind.to, "2G", append(kind.changes, scene.FromSnapshot(name))...)
	}
	pod = s.Run("second", node2, sources...)
	pod.RequireFound(written)
	pod.RequireSees("2G")
	require.Equal(t, sums, checksums(pod.Name))
	require.Regexp(t, `1\.8G .* /volumes/ext4`, s.Kubectl("exec", pod.Name, "--", "df", "-h", "/volumes/ext4"))

	// The snapshot is of 956Mi, which is more than 1G and more than a loop pool rounds that up to.
	same := s.NewClaim("same", s.Class("headroom", "xfs", scene.XFS), "1G", scene.FromSnapshot("xfs"))
	clone := s.NewClaim("clone", "headroom-thin", "2G", scene.FromClaim("ext4"))
	written = scene.Written{same: written["xfs"], clone: pod.Written()["ext4"]}
	s.Run("third", node1, same, clone).RequireFound(written)
	pod.RequireUndisturbed()

	s.Kubectl("delete", "volumesnapshot", "--all")
	s.Eventually("the snapshots have left the disks", func() bool { return !strings.Contains(plugin(t, s, "status"), "SNAPSHOT") })
}

func TestClaimGrowsByItselfWhileItsSnapshotIsCopied(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom-lvm", "256Mi", limit("4Gi"))
	pod := s.Run("writer", node2, claim)
	require.NoError(t, pod.Fill(claim, 1, 100*size.MiB))
	before, written := awaitSettled(s, claim), pod.Written()

	// The copy stands still while its destination is suspended. That is made first, and the second draft fixes the point in time.
	const suspendFirstDraft = `drafts() { dmsetup info -c --noheadings -o name | grep -E '^data-hr--new--[0-9a-f]{32}$'; }
		until first=$(drafts); do sleep 0.1; done
		until drafts | grep -qv "$first"; do sleep 0.1; done
		dmsetup suspend --nolockfs "$first" && echo "$first"`
	s.NewSnapshot("nightly", "headroom", claim)
	destination := s.OnNode(node2, "timeout", "120", "sh", "-c", suspendFirstDraft)
	resume := func() { _, _ = scene.Cluster.OnNode(s.Ctx, node2, "dmsetup", "resume", destination) }
	t.Cleanup(resume)
	status := func(field string) string {
		return s.Kubectl("get", "volumesnapshot", "nightly", "--output=jsonpath={.status."+field+"}")
	}
	s.Eventually("the point in time is fixed", func() bool { return status("creationTime") != "" })

	for range 12 {
		require.NoError(t, pod.Fill(claim, 1, 32*size.MiB))
		awaitSettled(s, claim)
	}
	require.Greater(t, pod.State(claim).Size, before+128*size.MiB)
	require.Equal(t, "false", status("readyToUse"))
	resume()
	s.AwaitSnapshots("nightly")
	pod.RequireUndisturbed()
	restored := s.NewClaim("restored", "headroom-lvm", size.Format(before), scene.FromSnapshot("nightly"))
	s.Run("reader", node2, restored).RequireFound(scene.Written{restored: written[claim]})
}

func TestDocumentedBackupAndMove(t *testing.T) {
	s := scene.New(t)
	runDocumented(t, s, "README.md", "examples/claim.yaml")
	s.Kubectl("exec", "app", "--", "sh", "-ec", "echo kept >/data/note")
	runDocumented(t, s, "docs/snapshots.md", "persistentVolumeClaimName")
	t.Cleanup(func() { s.Kubectl("delete", "volumesnapshot", "--all", "--wait=false") })
	runDocumented(t, s, "docs/snapshots.md", "name: restored")
	s.Run("reader", "", "restored").RequireSees("6Gi")
	require.Equal(t, "kept", s.Kubectl("exec", "reader", "--", "cat", "/volumes/restored/note"))
	s.Kubectl("delete", "pod/reader", "pvc/restored")

	other := map[string]string{node1: node2, node2: node1}[s.NodeOf("data")]
	s.Kubectl("delete", "pod", "app")
	runDocumented(t, s, "docs/snapshots.md", "name: moved", "NODE="+other)
	runDocumented(t, s, "docs/snapshots.md", "claimRef")
	pod := s.Run("app", "", "data")
	require.Equal(t, other, pod.Node)
	pod.RequireSees("8Gi")
	require.Equal(t, "kept", s.Kubectl("exec", "app", "--", "cat", "/volumes/data/note"))
}

// The driver is stopped, not killed, so that no restart can do the watchdog's work.
func TestWatchdogContainerThaws(t *testing.T) {
	s := scene.New(t)
	pod := s.Run("writer", node1, s.NewClaim("data", "headroom", "1Gi"))
	s.Kubectl("exec", pod.Name, "--", "sh", "-ec", "yes | head -c 300000000 >/volumes/data/bulk; sync")
	// The node is a guest of the test cluster, and runs one driver.
	const stopWhenFrozen = `notes=/var/lib/kubelet/plugins/headroom-csi.io/state/frozen
		pid=$(for p in /proc/[0-9]*; do if grep -qa -- --node-id= "$p/cmdline" && [ "$(cat "$p/comm")" = headroom ]; then echo "${p#/proc/}"; fi; done)
		touch /run/armed
		until set -- $notes/*.json; [ -e "$1" ]; do :; done
		sleep 0.2; kill -STOP "$pid"; echo "$pid"`
	stopped := make(chan string, 1)
	go func() {
		pid, _ := scene.Cluster.OnNode(t.Context(), node1, "sh", "-c", stopWhenFrozen)
		stopped <- strings.TrimSpace(pid)
	}()
	s.Eventually("the node waits for a freeze", func() bool { _, err := scene.Cluster.OnNode(s.Ctx, node1, "rm", "/run/armed"); return err == nil })
	s.NewSnapshot("frozen", "headroom", "data")
	pid := <-stopped
	t.Cleanup(func() { _, _ = scene.Cluster.OnNode(s.Ctx, node1, "sh", "-c", "kill -CONT "+pid) })
	s.Eventually("the watchdog thaws", func() bool {
		return strings.Contains(s.Driver("logs", s.NodePod(node1), "--container=watchdog"), "thawed a filesystem")
	})
	pod.RequireUndisturbed()
}

func TestChartInstallsWithoutSnapshotCRDs(t *testing.T) {
	s := scene.New(t)
	s.Eventually("earlier tests' snapshots have gone", func() bool {
		return s.Kubectl("get", "volumesnapshot,volumesnapshotcontent", "--all-namespaces", "--output=name") == ""
	})
	// Helm cannot upgrade a release that still has an object of a kind that is gone.
	require.NoError(t, scene.Cluster.Install(s.Ctx, "--set", "snapshots=false"))
	require.NoError(t, scene.Cluster.SnapshotCRDs(s.Ctx, "delete"))
	t.Cleanup(func() {
		require.NoError(t, scene.Cluster.SnapshotCRDs(s.Ctx, "apply"))
		require.NoError(t, scene.Cluster.Install(s.Ctx))
	})
	// That is what the plain manifests run. The chart's own choice, to leave the snapshotter out, is tested in tests/chart.
	rig.Must(scene.Cluster.Run(s.Ctx, "helm", "upgrade", "headroom", cluster.Chart, "--values", cluster.Values, "--set", "snapshots=true"))(t)
	s.Driver("delete", "pod", "--selector=app.kubernetes.io/component=controller")
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	source := s.NewClaim("source", "headroom", "64Mi")
	written := s.Run("first", node1, source).Written()
	clone := s.NewClaim("clone", "headroom", "64Mi", scene.FromClaim(source))
	s.Run("second", node2, clone).RequireFound(scene.Written{clone: written[source]})
}
