package e2e

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

// stallLVM holds the lock of the group "data" on a node, so that a call stops in its lvm command.
func stallLVM(t *testing.T, s *scene.Scene, node string) (release func()) {
	t.Helper()
	ctx, release := context.WithCancel(t.Context())
	go func() {
		_, _ = scene.Cluster.OnNode(ctx, node, "flock", "--no-fork", "/run/lock/lvm/V_data", "sleep", "600")
	}()
	s.Eventually("the lock is held", func() bool {
		_, err := scene.Cluster.OnNode(s.Ctx, node, "flock", "--nonblock", "--shared", "/run/lock/lvm/V_data", "true")
		return err != nil && strings.Contains(s.OnNode(node, "lslocks", "--output=COMMAND"), "sleep")
	})
	return release
}

func isStalled(s *scene.Scene, node string) bool {
	return strings.Contains(s.OnNode(node, "cat", "/proc/locks"), "->")
}

// deleteLeader deletes the controller that holds a sidecar's lease, and waits for the next leader.
func deleteLeader(s *scene.Scene, lease string) {
	field := func(name string) string { return s.Driver("get", "lease", lease, "--output=jsonpath={.spec."+name+"}") }
	s.Driver("delete", "pod", "--grace-period=1", field("holderIdentity")[:len("headroom-controller-0")])
	// The pod's successor has the same name, and may go on with the same term.
	last := field("renewTime")
	s.Eventually("there is a new leader", func() bool { return field("renewTime") != last })
}

func TestRestartsInTheMiddleOfAGrowth(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom-lvm", "128Mi")
	pod := s.Run("writer", node1, claim)
	for _, c := range []struct {
		size    string
		disturb func()
	}{
		{"512Mi", func() { deleteLeader(s, "external-resizer-headroom-csi-io") }},
		{"1Gi", func() { s.Driver("delete", "pod", "--grace-period=1", s.NodePod(node1)) }},
	} {
		release := stallLVM(t, s, node1)
		s.Request(c.size, claim)
		s.Eventually("the growth is under way", func() bool { return len(s.Claim(claim).Status.Conditions) > 0 && isStalled(s, node1) })
		c.disturb()
		require.NotEqual(t, c.size, s.Claim(claim).Status.Capacity.Storage().String())
		release()
		s.AwaitCapacity(c.size, claim)
		pod.RequireSees(c.size)
		pod.RequireUndisturbed()
		require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	}
}

func TestFailoverDuringCreationMakesOneVolume(t *testing.T) {
	s := scene.New(t)
	release1, release2 := stallLVM(t, s, node1), stallLVM(t, s, node2)
	claim := s.NewClaim("data", s.Class("headroom-lvm", "immediate", scene.Immediate), "128Mi")
	s.AwaitEvent(claim, "Provisioning:")
	s.Eventually("the creation is under way", func() bool { return isStalled(s, node1) || isStalled(s, node2) })
	deleteLeader(s, "headroom-csi-io")
	s.AwaitEvent(claim, "another call is changing or copying it")
	release1()
	release2()
	s.Volume(claim)
	require.Len(t, append(logicalVolumes(s, node1, claim), logicalVolumes(s, node2, claim)...), 1)
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
}

func TestUninstallKeepsDataAndPlainManifestsWork(t *testing.T) {
	s := scene.New(t)
	loop, lvm := s.NewClaim("loop", "headroom", "128Mi"), s.NewClaim("lvm", "headroom-lvm", "128Mi")
	pod := s.Run("writer", "", loop, lvm)
	t.Cleanup(func() { require.NoError(t, scene.Cluster.Install(s.Ctx)) })
	awaitGone := func() { s.Kubectl("wait", "--for=delete", "--timeout=4m", "namespace/"+cluster.Namespace) }

	runDocumented(t, s, "docs/install.md", "helm uninstall")
	require.NoError(t, scene.Cluster.Install(s.Ctx), "straight after an uninstall")
	requireNoRestarts(t, s)
	s.Grow("192Mi", loop, lvm)

	runDocumented(t, s, "docs/install.md", "helm uninstall")
	runDocumented(t, s, "docs/install.md", "delete namespace")
	pod.RequireUndisturbed()

	rig.Must(scene.Cluster.Run(s.Ctx, "kubectl", "apply", "-k", "deploy/kubernetes/manifests"))(t)
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	s.Grow("256Mi", loop)
	s.Volume(s.NewClaim("new", s.Class("headroom", "immediate", scene.Immediate), "16Mi"))
	rig.Must(scene.Cluster.Run(s.Ctx, "kubectl", "delete", "-k", "deploy/kubernetes/manifests"))(t)
	awaitGone()

	runDocumented(t, s, "README.md", "helm install")
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	s.Grow("384Mi", loop)
	runDocumented(t, s, "docs/install.md", "helm upgrade")
	s.Eventually("admission knows the class", func() bool { return s.TryRequest(lvm, "512Mi") == nil })
	s.Grow("512Mi", loop, lvm)
	pod.RequireSees("512Mi")
	pod.RequireUndisturbed()

	// While the driver was away, Kubernetes may have made VolumeAttachments for the pod.
	written := pod.Delete()
	s.Run("writer", "", loop, lvm).RequireFound(written)
}

func TestDrainAndMountWithNoController(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom", "128Mi")
	written := s.Run("writer", node2, claim).Written()
	restore := func() {
		s.Driver("scale", "statefulset", "headroom-controller", "--replicas=2")
		require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	}
	t.Cleanup(func() { s.Kubectl("uncordon", node1, node2); restore() })
	s.Driver("scale", "statefulset", "headroom-controller", "--replicas=0")
	s.Driver("wait", "--for=delete", "--timeout=2m", "pod", "--selector=app.kubernetes.io/component=controller")

	s.Kubectl("drain", node2, "--ignore-daemonsets", "--force")
	s.Eventually("the volume is unstaged", func() bool { return !strings.Contains(s.OnNode(node2, "cat", "/proc/mounts"), "kubernetes.io/csi") })
	s.Kubectl("uncordon", node2)
	pod := s.Run("writer", "", claim)
	pod.RequireFound(written)

	// Both replicas must also fit on a cluster of one node.
	s.Kubectl("cordon", node1)
	restore()
	s.Grow("256Mi", claim)
	s.Kubectl("uncordon", node1)
	s.Driver("delete", "pod", "headroom-controller-0")
}
