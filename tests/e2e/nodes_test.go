package e2e

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

func requireNoRestarts(t *testing.T, s *scene.Scene) {
	t.Helper()
	for _, pod := range rig.Must(scene.Client.CoreV1().Pods(cluster.Namespace).List(s.Ctx, meta.ListOptions{}))(t).Items {
		for _, container := range pod.Status.ContainerStatuses {
			require.True(t, pod.DeletionTimestamp != nil || container.RestartCount == 0, "%s of %s: %v", container.Name, pod.Name, container.LastTerminationState.Terminated)
		}
	}
}

// This is what `make e2e-versions` runs on each kernel and release of Kubernetes.
func TestEveryClass(t *testing.T) {
	s := scene.New(t)
	t.Log("Linux", s.OnNode(node1, "uname", "-r"), "and", s.OnNode(node1, "kubelet", "--version"))
	since := "--since=@" + s.OnNode(node1, "date", "+%s")
	claims := nineClaims(s, "320Mi")
	pod := s.Run("writer", node1, claims...)
	s.Grow("1G", claims...)
	pod.RequireSees("1G")

	// The default pool cannot hold the writer of a raw block volume, so that one is copied after its pod has ended.
	const unheld = "headroom-block"
	written := pod.Written()
	live := slices.DeleteFunc(slices.Clone(claims), func(claim string) bool { return claim == unheld })
	for _, claim := range live {
		s.NewSnapshot(claim, "headroom", claim)
	}
	s.AwaitSnapshots(live...)
	pod.RequireUndisturbed()
	pod.Delete()
	s.AwaitSnapshots(s.NewSnapshot(unheld, "headroom", unheld))

	var restored []string
	for _, claim := range claims {
		source := s.Claim(claim).Spec
		sameMode := func(c *core.PersistentVolumeClaim) { c.Spec.VolumeMode = source.VolumeMode }
		restored = append(restored, s.NewClaim(claim+"-restored", *source.StorageClassName, "1200M", scene.FromSnapshot(claim), sameMode))
		written[claim+"-restored"] = written[claim]
	}
	pod = s.Run("reader", node1, restored...)
	pod.RequireFound(written)
	pod.RequireSees("1200M")

	// A growth may race with the zeroing of one inode table.
	errors := s.OnNode(node1, "journalctl", "--dmesg", "--quiet", "--priority=err", since)
	require.LessOrEqual(t, strings.Count(errors, "WRITE_ZEROES"), 1, errors)
	require.NotContains(t, errors, "I/O error")
}

// requireNodeSaysWhy checks all three signs of a node that cannot serve the default class.
func requireNodeSaysWhy(t *testing.T, s *scene.Scene, node, phrase string) {
	t.Helper()
	s.Eventually("the node has an event", func() bool { return strings.Contains(s.Kubectl("describe", "node", node), phrase) })
	s.Eventually("the node has no capacity", func() bool { return s.Capacity("headroom", node) <= 0 })
	s.Eventually("doctor finds it", func() bool {
		said, err := scene.Cluster.Run(s.Ctx, "kubectl", "headroom", "doctor")
		return err != nil && strings.Contains(said, phrase)
	})
}

func TestNodeThatCannotServeSaysSo(t *testing.T) {
	s := scene.New(t)
	// As on MicroK8s, the chart is given a symbolic link, and kubelet uses the real directory.
	for _, node := range cluster.Nodes {
		s.OnNode(node, "ln", "-sfn", "/var/lib/kubelet", "/var/lib/link")
	}
	bound := s.NewClaim("bound", s.Class("headroom", "immediate", scene.Immediate), "16Mi")
	node := s.NodeOf(bound)
	s.Upgrade("--set", "node.kubeletDir=/var/lib/link")
	requireNodeSaysWhy(t, s, node, "set node.kubeletDir to /var/lib/kubelet")
	s.NewPod("writer", s.PodSpec("", bound))
	s.AwaitEvent("writer", "FailedMount", "node.kubeletDir")

	// With the container's own /sys, which runc leaves read-only.
	s.Driver("patch", "daemonset", "headroom-node", "--patch",
		`{"spec":{"template":{"spec":{"containers":[{"name":"headroom","volumeMounts":[{"mountPath":"/sys","$patch":"delete"}]}]}}}}`)
	requireNodeSaysWhy(t, s, node, "mount the host's /sys")

	require.NoError(t, scene.Cluster.Install(s.Ctx))
	s.Await("writer", bound)
}

func TestSlowNodeIsNotTakenForDead(t *testing.T) {
	s := scene.New(t)
	pod := s.NodePod(node1)
	state := func() (string, int) {
		restarts := s.Driver("get", "pod", pod, "--output=jsonpath={.status.containerStatuses[*].restartCount}")
		return restarts, strings.Count(s.Driver("logs", pod), "connected to a controller")
	}
	s.Eventually("the node is connected", func() bool {
		return strings.Count(metricsOf(s, "controller"), `headroom_node_connected{node="node-1"} 1`) == 2
	})
	restarts, connections := state()
	// The node is a guest of the test cluster, and runs one driver.
	pid := s.OnNode(node1, "pgrep", "--full", "^headroom node")
	s.OnNode(node1, "kill", "-STOP", pid)
	time.Sleep(80 * time.Second)
	s.OnNode(node1, "kill", "-CONT", pid)
	require.Equal(t, node1, s.Run("writer", node1, s.NewClaim("data", "headroom", "16Mi")).Node)
	restartsAfter, connectionsAfter := state()
	require.Equal(t, restarts, restartsAfter)
	require.Equal(t, connections, connectionsAfter)
}

func TestRolloutKeepsEveryNodeConnected(t *testing.T) {
	s := scene.New(t)
	s.Driver("rollout", "restart", "statefulset", "headroom-controller")
	old := s.Driver("get", "pod", "headroom-controller-0", "--output=jsonpath={.metadata.uid}")
	s.Eventually("the rollout takes the last of the old replicas", func() bool {
		pod, err := scene.Client.CoreV1().Pods(cluster.Namespace).Get(s.Ctx, "headroom-controller-0", meta.GetOptions{})
		return err != nil || string(pod.UID) != old || pod.DeletionTimestamp != nil
	})
	metrics := s.Kubectl("get", "--raw", "/api/v1/namespaces/"+cluster.Namespace+"/pods/headroom-controller-1:9809/proxy/metrics")
	for _, node := range cluster.Nodes {
		require.Contains(t, metrics, `headroom_node_connected{node="`+node+`"} 1`)
	}
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	s.Driver("wait", "--for=jsonpath={.status.disruptionsAllowed}=1", "poddisruptionbudget/headroom-controller")
}
