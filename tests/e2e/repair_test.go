package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/volume"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

func poolIDOf(t *testing.T, s *scene.Scene, claim string) string {
	t.Helper()
	return rig.Must(volume.ParseID(s.Volume(claim).Spec.CSI.VolumeHandle))(t).Pool
}

func TestAPoolLeftOutOfTheValuesLosesNothing(t *testing.T) {
	s := scene.New(t)
	pod := s.Run("writer", node1, s.NewClaim("data", "headroom-lvm", "16Mi"))
	pool := poolIDOf(t, s, "data")

	// To the plugin, a namespace with no controller is a driver that is not installed.
	output, err := lab.Output(pluginCommand(s.Ctx, s, "doctor", "--driver-namespace", s.Namespace))
	require.Equal(t, 2, exitCode(err))
	require.Contains(t, output, "no controller answers")
	output, err = lab.Output(pluginCommand(s.Ctx, s, "status", "--driver-namespace", s.Namespace))
	require.Equal(t, 2, exitCode(err))
	require.Regexp(t, `(?m)^data .* unknown$`, output)

	s.Upgrade("--set-json", `pools=[{"name":"default","type":"loop","dir":"/var/lib/headroom"}]`, "--set-json", `storageClasses=[{"name":"headroom"}]`)
	s.Eventually("doctor says to put it back", func() bool { return strings.Contains(findings(t, s, "PoolUnavailable"), "put the pool back") })
	require.ErrorContains(t, pluginFails(t, s, "orphans", "--delete", s.Volume("data").Name, "--yes"), "running pod")
	require.ErrorContains(t, pluginFails(t, s, "retire", node1, "--lost-pool", pool, "--yes"), "running pod")
	require.ErrorContains(t, pluginFails(t, s, "retire", "nod-1", "--yes"), `did you mean "node-1"`)
	s.Eventually("the node has an event", func() bool {
		return strings.Contains(s.Kubectl("describe", "node", node1), pool+" is not among this node's pools")
	})
	pod.RequireUndisturbed()
}

func TestAdoptGivesAVolumeToItsLastClaim(t *testing.T) {
	s := scene.New(t)
	class := s.Class("headroom", "immediate", scene.Immediate)
	node := s.NodeOf(s.NewClaim("temporary", class, "16Mi"))
	pv := s.Volume("temporary").Name
	s.Kubectl("patch", "pv", pv, "--patch", `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	s.Kubectl("delete", "pvc", "temporary")
	s.Kubectl("wait", "--for=jsonpath={.status.phase}=Released", "pv/"+pv)
	runDocumented(t, s, "docs/recovery.md", "--claim", "NODE="+node, "PV="+pv, "NAMESPACE="+s.Namespace)
	written := s.Run("writer", "", s.NewClaim("data", class, "16Mi")).Delete()

	require.Equal(t, pv, forgetVolume(s, "data").Name)
	require.Contains(t, plugin(t, s, "adopt", node, pv, "--class", class), "for "+s.Namespace+"/data")
	s.Run("heir", "", s.NewClaim("data", class, "16Mi")).RequireFound(written)
	s.Kubectl("patch", "pv", pv, "--patch", `{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`)
}

func TestOrphanedSnapshots(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", s.Class("headroom", "immediate", scene.Immediate), "16Mi")
	node := s.NodeOf(claim)
	// forget leaves a snapshot on its disk with no objects, and returns its name there.
	forget := func(name string) string {
		s.AwaitSnapshots(s.NewSnapshot(name, "headroom", claim))
		uid := s.Kubectl("get", "volumesnapshot", name, "--output=jsonpath={.metadata.uid}")
		s.Kubectl("patch", "volumesnapshotcontent", "snapcontent-"+uid, "--type=merge", "--patch", `{"spec":{"deletionPolicy":"Retain"}}`)
		s.Kubectl("delete", "volumesnapshot", name, "--timeout=2m")
		s.Kubectl("delete", "volumesnapshotcontent", "snapcontent-"+uid, "--ignore-not-found", "--timeout=2m")
		return "snapshot-" + uid
	}
	junk, nightly := forget("junk"), forget("nightly")
	found, code := report[repair.Orphans](t, s, "orphans")
	require.Equal(t, 2, code)
	require.Len(t, found.Snapshots, 2)

	plugin(t, s, "orphans", "--delete", junk, "--yes")
	require.NotContains(t, plugin(t, s, "status"), "junk")

	content, _, _ := strings.Cut(strings.TrimPrefix(plugin(t, s, "adopt", node, nightly), "volumesnapshotcontent/"), ":")
	runDocumented(t, s, "docs/recovery.md", "volumeSnapshotContentName", "CONTENT="+content)
	s.AwaitSnapshots("nightly")
	s.Kubectl("patch", "volumesnapshotcontent", content, "--type=merge", "--patch", `{"spec":{"deletionPolicy":"Delete"}}`)
	s.Kubectl("delete", "volumesnapshot", "nightly", "--timeout=2m")
	s.Eventually("the snapshots have left the disks", func() bool { return !strings.Contains(plugin(t, s, "status"), "SNAPSHOT") })
}
