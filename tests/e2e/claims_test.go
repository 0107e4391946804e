package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

func TestDefaultClassThatComesLater(t *testing.T) {
	s := scene.New(t)
	classless := s.NewClaim("classless", "", "128Mi", func(claim *core.PersistentVolumeClaim) { claim.Spec.StorageClassName = nil })
	optedOut := s.NewClaim("opted-out", "", "128Mi")
	s.AwaitEvent(classless, "no storage class is set")

	s.Kubectl("annotate", "storageclass", "headroom", "storageclass.kubernetes.io/is-default-class=true")
	t.Cleanup(func() {
		s.Kubectl("annotate", "storageclass", "headroom", "storageclass.kubernetes.io/is-default-class-")
	})
	s.Eventually("the claim is given the class", func() bool { return s.Claim(classless).Spec.StorageClassName != nil })
	pod := s.Run("writer", "", classless)
	s.Grow("256Mi", classless)
	require.Equal(t, core.ClaimPending, s.Claim(optedOut).Status.Phase)
	require.Empty(t, *s.Claim(optedOut).Spec.StorageClassName)

	class := rig.Must(scene.Client.StorageV1().StorageClasses().Get(s.Ctx, "headroom", meta.GetOptions{}))(t)
	s.Kubectl("delete", "storageclass", "headroom")
	pod.RequireUndisturbed()
	class.ResourceVersion, class.UID = "", ""
	rig.Must(scene.Client.StorageV1().StorageClasses().Create(s.Ctx, class, meta.CreateOptions{}))(t)
	s.Eventually("admission knows the class again", func() bool { return s.TryRequest(classless, "512Mi") == nil })
	s.AwaitCapacity("512Mi", classless)
	pod.RequireSees("512Mi")
	pod.RequireUndisturbed()
}

func TestEitherProvisionerAnnotation(t *testing.T) {
	const current, beta = "volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"
	s := scene.New(t)
	class := s.Class("headroom", "immediate", scene.Immediate)
	// It would write both.
	require.NoError(t, scene.Cluster.Kill(s.Ctx, "kube-controller-manager"))
	restart := func() { require.NoError(t, scene.Cluster.Start(s.Ctx, "kube-controller-manager")) }
	t.Cleanup(restart)

	neither := s.NewClaim("neither", class, "16Mi")
	cases := map[string][]scene.ClaimChange{
		"current": {scene.Annotated(current, "headroom-csi.io")},
		"beta":    {scene.Annotated(beta, "headroom-csi.io")},
		"both":    {scene.Annotated(current, "headroom-csi.io"), scene.Annotated(beta, "headroom-csi.io")},
	}
	provisioned := func(claim string) bool {
		_, err := scene.Client.CoreV1().PersistentVolumes().Get(s.Ctx, "pvc-"+string(s.Claim(claim).UID), meta.GetOptions{})
		return err == nil
	}
	for name, annotations := range cases {
		s.NewClaim(name, class, "16Mi", annotations...)
		s.Eventually(name+" is provisioned", func() bool { return provisioned(name) })
		require.Len(t, s.Claim(name).Annotations, len(annotations))
	}
	require.False(t, provisioned(neither))
	restart()
	s.AwaitCapacity("16Mi", neither, "current", "beta", "both")
}

func TestMistypedClassSaysWhy(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", s.Class("headroom", "typo", func(class *storage.StorageClass) { class.Parameters["pol"] = "lvm" }), "16Mi")
	s.NewPod("writer", s.PodSpec("", claim))
	s.AwaitEvent(claim, `there is no parameter "pol": did you mean "pool"?`)
}

func TestOrdinaryWorkloads(t *testing.T) {
	s := scene.New(t)
	retained := s.NewClaim("data", s.Class("headroom", "retain", func(class *storage.StorageClass) {
		class.ReclaimPolicy, class.MountOptions = new(core.PersistentVolumeReclaimRetain), []string{"noatime"}
	}), "128Mi")
	single := s.NewClaim("single", "headroom", "128Mi", func(claim *core.PersistentVolumeClaim) {
		claim.Spec.AccessModes = []core.PersistentVolumeAccessMode{core.ReadWriteOncePod}
	})
	spec := s.PodSpec("", retained, single)
	spec.SecurityContext = &core.PodSecurityContext{RunAsUser: new(int64(1000)), RunAsGroup: new(int64(1000)), FSGroup: new(int64(2000)), RunAsNonRoot: new(true)}
	spec.Volumes = append(spec.Volumes, core.Volume{Name: "scratch", VolumeSource: core.VolumeSource{Ephemeral: &core.EphemeralVolumeSource{
		VolumeClaimTemplate: &core.PersistentVolumeClaimTemplate{Spec: scene.ClaimOf("", "headroom", "128Mi").Spec},
	}}})
	spec.Containers[0].VolumeMounts = append(spec.Containers[0].VolumeMounts,
		core.VolumeMount{Name: "scratch", MountPath: "/volumes/scratch"}, core.VolumeMount{Name: retained, MountPath: "/volumes/part", SubPath: "a/b"})
	s.NewPod("writer", spec)
	pod := s.Await("writer", retained, single, "scratch", "part")
	s.Grow("512Mi", retained, single, "writer-scratch")
	pod.RequireSees("512Mi")
	require.Regexp(t, `/volumes/data ext4 rw,noatime`, s.Kubectl("exec", pod.Name, "--", "cat", "/proc/mounts"))

	s.NewPod("second", s.PodSpec("", single))
	s.AwaitEvent("second", "ReadWriteOncePod")
	s.Kubectl("delete", "pod", "second")

	volume, written := s.Volume(retained), pod.Delete()
	s.Kubectl("delete", "pvc", retained)
	s.Kubectl("wait", "--for=jsonpath={.status.phase}=Released", "pv/"+volume.Name)
	s.Kubectl("patch", "pv", volume.Name, "--patch", `{"spec":{"claimRef":null}}`)
	s.NewClaim(retained, volume.Spec.StorageClassName, "512Mi", func(claim *core.PersistentVolumeClaim) { claim.Spec.VolumeName = volume.Name })
	pod = s.Run("heir", "", retained)
	s.Kubectl("patch", "pv", volume.Name, "--patch", `{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`)
	pod.RequireFound(written)
	s.Grow("1Gi", retained)
	pod.RequireSees("1Gi")
}

func TestFullDefaultPoolCausesNoDiskPressure(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom", "1Gi")
	pod := s.Run("writer", node1, claim)
	s.Request("1Ti", claim)
	s.AwaitEvent(claim, "the largest size that fits is ")
	_, advice, _ := strings.Cut(strings.Join(s.Events(claim), " "), "the largest size that fits is ")
	fits, _, _ := strings.Cut(advice, ";")
	largest := rig.Must(size.Parse(fits))(t)
	require.Greater(t, largest, cluster.RootDiskSize*6/10)
	// The node's own logs keep growing meanwhile.
	s.Grow(size.Format(largest-16*size.MiB), claim)
	require.NoError(t, pod.Fill(claim, 1, 200*size.MiB))

	var blocks, available float64
	_, err := fmt.Sscan(s.OnNode(node1, "stat", "--file-system", "--format=%b %a", "/var/lib/kubelet"), &blocks, &available)
	require.NoError(t, err)
	require.InDelta(t, 0.25, available/blocks, 0.005)
	// Kubelet looks every ten seconds.
	require.Never(t, func() bool {
		return s.Kubectl("get", "node", node1, `--output=jsonpath={.status.conditions[?(@.type=="DiskPressure")].status}`) != "False"
	}, 25*time.Second, 2*time.Second)
	pod.RequireUndisturbed()
}
