// Package e2e tests the chart and the image on a real cluster. Run it with `make e2e`.
package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/scene"
)

func TestMain(m *testing.M) { scene.Main(m) }

const node1, node2 = "node-1", "node-2"

var classes = []string{"headroom", "headroom-lvm", "headroom-thin"}

// nineClaims makes a claim for each class with ext4, xfs and raw block.
func nineClaims(s *scene.Scene, size string) (claims []string) {
	for _, class := range classes {
		claims = append(claims,
			s.NewClaim(class+"-ext4", class, size),
			s.NewClaim(class+"-xfs", s.Class(class, "xfs", scene.XFS), size),
			s.NewClaim(class+"-block", class, size, scene.Block))
	}
	return claims
}

// watchPending counts the updates in which a claim shows FileSystemResizePending, and all updates.
func watchPending(s *scene.Scene) (pending, all *atomic.Int64) {
	pending, all = new(atomic.Int64), new(atomic.Int64)
	s.WatchClaims(func(claim *core.PersistentVolumeClaim) {
		for _, condition := range claim.Status.Conditions {
			if condition.Type == core.PersistentVolumeClaimFileSystemResizePending {
				pending.Add(1)
			}
		}
		all.Add(1)
	})
	return pending, all
}

func TestOnlineGrowth(t *testing.T) {
	s := scene.New(t)
	claims := nineClaims(s, "320Mi")
	pod := s.Run("writer", node2, claims...)
	pod.RequireSees("320Mi")
	mounts := s.Kubectl("exec", pod.Name, "--", "cat", "/proc/mounts")
	for _, class := range classes {
		require.Contains(t, mounts, "/volumes/"+class+"-ext4 ext4 ")
		require.Contains(t, mounts, "/volumes/"+class+"-xfs xfs ")
	}
	pending, _ := watchPending(s)
	s.Grow("1G", claims...)
	pod.RequireSees("1G")
	pod.RequireUndisturbed()

	written := pod.Delete()
	s.Eventually("the volumes are unstaged", func() bool { return !strings.Contains(s.OnNode(node2, "cat", "/proc/mounts"), "kubernetes.io/csi") })
	s.Grow("1.5Gi", claims...)
	pod = s.Run("writer", "", claims...)
	pod.RequireFound(written)
	pod.RequireSees("1.5Gi")
	require.Zero(t, pending.Load())

	s.Upgrade("--set", "expansion=two-phase")
	s.Request("2Gi", claims...)
	s.Eventually("the first phase is over", func() bool { return pending.Load() >= 6 })
	// Kubelet looks at a pod's claims when it syncs the pod, and otherwise that takes a minute.
	s.Kubectl("annotate", "pod", pod.Name, "test/sync=now")
	s.AwaitCapacity("2Gi", claims...)
	pod.RequireSees("2Gi")
	pod.RequireUndisturbed()
	require.GreaterOrEqual(t, strings.Count(s.Driver("logs", s.NodePod(node2)), "msg=call method=NodeExpandVolume"), 6)
}

func TestStatefulSetNeverShowsAPendingState(t *testing.T) {
	s := scene.New(t)
	pods, claims := s.StatefulSet("db", 3, scene.ClaimOf("data", "headroom", "128Mi"))
	pending, all := watchPending(s)
	for round := range 20 {
		s.Grow(fmt.Sprint(192+64*round, "Mi"), claims...)
	}
	s.Eventually("the watch has caught up", func() bool { return all.Load() >= 20*3*3 })
	require.Zero(t, pending.Load())
	for _, pod := range pods {
		pod.RequireSees("1408Mi")
		pod.RequireUndisturbed()
	}

	s.Upgrade("--set", "expansion=two-phase")
	s.Request("1500Mi", claims...)
	s.Eventually("the same watch sees the pending state", func() bool { return pending.Load() > 0 })
}

func TestFailedGrowthRecovers(t *testing.T) {
	t.Cleanup(func() {
		require.Eventually(t, func() bool {
			_, err := scene.Cluster.OnNode(context.Background(), node1, "vgreduce", "data", cluster.SpareDisk)
			return err == nil || strings.Contains(err.Error(), "Failed to find")
		}, scene.Patience, time.Second)
	})
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom-lvm", "1Gi")
	pod := s.Run("writer", node1, claim)
	awaitRefusal := func(size string) {
		s.Request(size, claim)
		s.Eventually("the claim says why", func() bool {
			return slices.ContainsFunc(s.Claim(claim).Status.Conditions, func(c core.PersistentVolumeClaimCondition) bool {
				return strings.Contains(c.Message, `on node "node-1": `+size+` does not fit in pool "lvm": the largest size that fits is 12Gi`)
			})
		})
	}

	awaitRefusal("100Gi")
	written := pod.Delete()
	pod = s.Run("writer", "", claim)
	pod.RequireFound(written)
	pod.RequireSees("1Gi")
	s.Grow("2Gi", claim)
	pod.RequireSees("2Gi")

	require.ErrorContains(t, s.TryRequest(claim, "1Gi"), "can not be less")
	s.Kubectl("create", "quota", "storage", "--hard=requests.storage=3Gi")
	s.Eventually("the quota counts", func() bool { return strings.Contains(s.Kubectl("get", "quota"), "2Gi/3Gi") })
	require.ErrorContains(t, s.TryRequest(claim, "4Gi"), "exceeded quota")
	require.Equal(t, "2Gi", s.Claim(claim).Spec.Resources.Requests.Storage().String())
	pod.RequireSees("2Gi")
	s.Kubectl("delete", "quota", "storage")

	awaitRefusal("13Gi")
	driver := s.NodePod(node1)
	s.OnNode(node1, "vgextend", "data", cluster.SpareDisk)
	added := time.Now()
	s.AwaitCapacity("13Gi", claim)
	// This is the chart's retry interval at work, not a measure of speed: the sidecar's default is five minutes.
	require.Less(t, time.Since(added), time.Minute)
	pod.RequireSees("13Gi")
	pod.RequireUndisturbed()
	require.Equal(t, driver, s.NodePod(node1))
}
