package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/scene"
)

// logicalVolumes returns the size of each volume that a node has for a claim.
func logicalVolumes(s *scene.Scene, node, claim string) []string {
	return strings.Fields(s.OnNode(node, "lvs", "--noheadings", "--options=lv_size", "--select=lv_name!~wipe", "@headroom-csi.io/claim="+s.Namespace+"/"+claim))
}

func TestPlacement(t *testing.T) {
	s := scene.New(t)
	s.Eventually("the pools are empty", func() bool {
		return s.Capacity("headroom-lvm", node1) > 10*size.GiB && s.Capacity("headroom-lvm", node2) > 21*size.GiB
	})
	large := s.NewClaim("large", "headroom-lvm", "13Gi", scene.Block)
	small := s.NewClaim("small", "headroom-lvm", "1Gi")
	s.NewPod("small", s.PodSpec(node1, small))
	require.Equal(t, node2, s.Run("large", "", large).Node)
	s.Await("small", small)

	s.Grow("14Gi", large)
	s.Grow("2Gi", small)
	require.Equal(t, []string{"14.00g"}, logicalVolumes(s, node2, large))
	require.Equal(t, []string{"2.00g"}, logicalVolumes(s, node1, small))
	require.Empty(t, append(logicalVolumes(s, node1, large), logicalVolumes(s, node2, small)...))

	tooLarge := s.NewClaim("too-large", s.Class("headroom-lvm", "immediate", scene.Immediate), "30Gi")
	s.AwaitEvent(tooLarge, "none of 2 nodes has room", "the largest size that fits")
}

// cutPower kills a node. It is back at the end of the test, if not before.
func cutPower(t *testing.T, s *scene.Scene, node string) (powerOn func()) {
	t.Helper()
	require.NoError(t, scene.Cluster.Kill(s.Ctx, node))
	powerOn = func() {
		require.NoError(t, scene.Cluster.Start(s.Ctx, node))
		// For a while, the API still shows the node and its pods as they were before the cut.
		s.Eventually("the node is connected again", func() bool {
			return strings.Count(metricsOf(s, "controller"), `headroom_node_connected{node="`+node+`"} 1`) == 2
		})
		require.NoError(t, scene.Cluster.AwaitNodes(s.Ctx))
		require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	}
	t.Cleanup(powerOn)
	return powerOn
}

func TestNodeLosesPower(t *testing.T) {
	s := scene.New(t)
	near := s.NewClaim("near", "headroom", "128Mi")
	s.NewPod("near", s.PodSpec(node1, near))
	var far []string
	for _, class := range classes {
		far = append(far, s.NewClaim(class, class, "320Mi"), s.NewClaim(class+"-xfs", s.Class(class, "xfs", scene.XFS), "320Mi"))
	}
	far = append(far, s.NewClaim("block", "headroom", "320Mi", scene.Block))
	farPod, nearPod := s.Run("far", node2, far...), s.Await("near", near)
	written := farPod.Written()

	powerOn := cutPower(t, s, node2)
	s.Request("1Gi", far...)
	s.AwaitEvent(far[0], `node "node-2" is not connected`)
	for _, next := range []string{"256Mi", "512Mi"} {
		s.Grow(next, near)
		nearPod.RequireSees(next)
	}
	require.Equal(t, node1, s.NodeOf(s.NewClaim("new", s.Class("headroom", "immediate", scene.Immediate), "16Mi")))
	require.Equal(t, "320Mi", s.Claim(far[0]).Status.Capacity.Storage().String())

	powerOn()
	s.AwaitCapacity("1Gi", far...)
	farPod = s.Await("far", far...)
	farPod.RequireFound(written)
	farPod.RequireSees("1Gi")
	nearPod.RequireUndisturbed()
}

func TestPoolsDifferByNode(t *testing.T) {
	s := scene.New(t)
	s.Upgrade("--set", "groupLabel=kubernetes.io/hostname", "--set-json", `groups=[{"name":"node-2","pools":[]}]`, "--set-json",
		`pools=[{"name":"default","type":"loop","dir":"/var/lib/headroom"},{"name":"lvm","type":"lvm","vg":"late"},{"name":"thin","type":"lvm","vg":"absent"}]`)
	s.Eventually("only what works has capacity", func() bool {
		return s.Capacity("headroom", node1) > 0 && s.Capacity("headroom", node2) <= 0 && s.Capacity("headroom-lvm", node1) <= 0
	})
	require.Equal(t, node1, s.Run("works", "", s.NewClaim("works", "headroom", "64Mi")).Node)
	driver := s.NodePod(node1)
	require.Contains(t, s.Driver("logs", driver), `the volume group \"late\" was not found`)

	s.OnNode(node1, "vgcreate", "late", "/dev/vdd")
	t.Cleanup(func() { s.OnNode(node1, "vgremove", "late") })
	s.Eventually("the pool is opened", func() bool { return s.Capacity("headroom-lvm", node1) > 0 })
	require.Equal(t, driver, s.NodePod(node1))
}
