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

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

func limit(to string) scene.ClaimChange { return scene.Annotated(autogrow.LimitAnnotation, to) }

func requested(s *scene.Scene, claim string) int64 { return autogrow.Request(s.Claim(claim)) }

func countEvents(s *scene.Scene, claim, reason string) int {
	return strings.Count("\n"+strings.Join(s.Events(claim), "\n"), "\n"+reason+":")
}

// awaitSettled waits until a claim has what it asks for.
func awaitSettled(s *scene.Scene, claim string) int64 {
	s.Eventually(claim+" has settled", func() bool { c := s.Claim(claim); return autogrow.Capacity(c) == autogrow.Request(c) })
	return requested(s, claim)
}

func TestFastWriterNeverMeetsTheEnd(t *testing.T) {
	const data = 4 * size.GiB
	for _, c := range []struct {
		class, first string
		piece        int64
		every        time.Duration
	}{
		{"headroom", "512Mi", data, 0},
		// xfs takes a gigabyte a second into its cache, and lvextend needs two seconds on the one processor that it shares with the writer.
		{"headroom-lvm", "1Gi", 64 * size.MiB, 250 * time.Millisecond},
	} {
		for _, filesystem := range []string{"ext4", "xfs"} {
			t.Run(c.class+"/"+filesystem, func(t *testing.T) {
				s := scene.New(t)
				class := c.class
				if filesystem == "xfs" {
					class = s.Class(class, "xfs", scene.XFS)
				}
				growing, fixed := s.NewClaim("growing", class, c.first, limit("20Gi")), s.NewClaim("fixed", class, c.first)
				pod := s.Run("writer", node2, growing, fixed)
				start := time.Now()
				for range data / c.piece {
					next := time.After(c.every)
					require.NoError(t, pod.Fill(growing, 1, c.piece))
					<-next
				}
				took, final := time.Since(start), awaitSettled(s, growing)
				t.Logf("wrote at %.0f MB/s; %d growths, to %.2fx the data", float64(data)/took.Seconds()/1e6, countEvents(s, growing, "AutoGrow"), float64(final)/float64(data))
				require.LessOrEqual(t, float64(final), 1.6*float64(data))
				pod.State(growing)
				require.ErrorContains(t, pod.Fill(fixed, 1, data), "no space left on device")
			})
		}
	}
}

func TestVolumeGrowsBeforeItsInodesRunOut(t *testing.T) {
	s := scene.New(t)
	// Each has 8,192 inodes.
	growing := []string{s.NewClaim("loop", "headroom", "128Mi", limit("20Gi")), s.NewClaim("lvm", "headroom-lvm", "128Mi", limit("20Gi"))}
	fixed := s.NewClaim("fixed", "headroom", "128Mi")
	pod := s.Run("writer", node2, append(growing, fixed)...)
	for _, claim := range growing {
		start := time.Now()
		require.NoError(t, pod.Fill(claim, 30000, 0))
		t.Logf("%s: made %.0f files a second; grew to %s", claim, 30000/time.Since(start).Seconds(), size.Format(awaitSettled(s, claim)))
		s.AwaitEvent(claim, "AutoGrow:", "inodes")
	}
	require.ErrorContains(t, pod.Fill(fixed, 30000, 0), "no space left on device")
}

func TestWhereAutoGrowthStops(t *testing.T) {
	s := scene.New(t)
	// These want to grow for as long as they have under 50Gi free.
	eager := scene.Annotated(autogrow.AtAnnotation, "50Gi")
	class := s.Class("headroom", "growing", func(class *storage.StorageClass) {
		meta.SetMetaDataAnnotation(&class.ObjectMeta, autogrow.LimitAnnotation, "1G")
	})
	claims := []string{
		s.NewClaim("idle", class, "128Mi"),
		s.NewClaim("limited", class, "128Mi", eager),
		s.NewClaim("off", class, "128Mi", eager, limit("0")),
		s.NewClaim("mistyped", class, "128Mi", eager, scene.Annotated(autogrow.ByAnnotation, "5 gigs")),
		s.NewClaim("pool", "headroom-lvm", "128Mi", eager, limit("1Ti")),
		s.NewClaim("quota", "headroom-thin", "128Mi", eager, limit("1Ti")),
	}
	s.Kubectl("create", "quota", "thin", "--hard=headroom-thin.storageclass.storage.k8s.io/requests.storage=700Mi")
	pod := s.Run("writer", node1, claims...)

	s.AwaitEvent("limited", "AutoGrowAtLimit:", "limit of 1G")
	s.AwaitCapacity("1G", "limited")
	s.AwaitEvent("mistyped", "AutoGrowInvalid:", autogrow.ByAnnotation+`="5 gigs" on the claim`)
	s.AwaitEvent("pool", "AutoGrowPoolFull:")
	s.AwaitCapacity(size.Format(12*size.GiB-64*size.MiB), "pool")
	s.AwaitEvent("quota", "AutoGrowAtQuota:", `ResourceQuota "thin"`)
	s.AwaitCapacity("700Mi", "quota")
	require.Contains(t, metricsOf(s, "controller"), fmt.Sprintf(`headroom_autogrow_blocked{claim="limited",claim_namespace=%q,reason="AutoGrowAtLimit"} 1`, s.Namespace))

	s.Kubectl("patch", "quota", "thin", "--patch", `{"spec":{"hard":{"headroom-thin.storageclass.storage.k8s.io/requests.storage":"1Gi"}}}`)
	s.AwaitCapacity("1Gi", "quota")
	for _, claim := range []string{"idle", "off", "mistyped"} {
		require.Equal(t, 128*size.MiB, requested(s, claim), claim)
	}
	require.Equal(t, 1, countEvents(s, "limited", "AutoGrowAtLimit"), "two replicas heard of it many times")
	pod.RequireUndisturbed()
}

func TestRefusedAutoGrowthIsTakenBack(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom-lvm", "128Mi", scene.Annotated(autogrow.AtAnnotation, "1Gi"), scene.Annotated(autogrow.ByAnnotation, "8Gi"), limit("0"))
	s.Run("writer", node1, claim)
	// The space goes between the node's report and the growth.
	s.Eventually("the pool is empty", func() bool { return s.Capacity("headroom-lvm", node1) > 10*size.GiB })
	s.OnNode(node1, "lvcreate", "--size", "11g", "--zero", "n", "--name", "thief", "data")
	t.Cleanup(func() { s.OnNode(node1, "lvremove", "--yes", "data/thief") })
	s.Kubectl("annotate", "pvc", claim, "--overwrite", autogrow.LimitAnnotation+"=1Ti")
	s.AwaitCapacity("960Mi", claim)
	s.AwaitEvent(claim, "AutoGrowPoolFull:")
	// Unless the node's periodic refresh happened to come first, the first request was refused.
	require.Equal(t, countEvents(s, claim, "VolumeResizeFailed") > 0, countEvents(s, claim, "AutoGrowTakenBack") > 0)

	s.Request("5Gi", claim)
	s.Eventually("the user's request is refused", func() bool { return autogrow.Refused(s.Claim(claim)) })
	require.Never(t, func() bool { return requested(s, claim) != 5*size.GiB }, 6*time.Second, time.Second, "it is not ours to lower")
}

func TestFailoverGrowsNothingTwice(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom-lvm", "1Gi", limit("10Gi"), scene.Annotated(autogrow.AtAnnotation, "5%"), scene.Annotated(autogrow.ByAnnotation, "1Gi"))
	pod := s.Run("writer", node1, claim)
	release := stallLVM(t, s, node1)
	require.NoError(t, pod.Fill(claim, 1, 56*size.MiB))
	s.Eventually("the growth is under way", func() bool { return len(s.Claim(claim).Status.Conditions) > 0 })
	s.Driver("delete", "pod", "--grace-period=1", "--selector=app.kubernetes.io/component=controller")
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	release()
	s.AwaitCapacity("2Gi", claim)
	require.Never(t, func() bool { return requested(s, claim) != 2*size.GiB }, 6*time.Second, time.Second)
	require.Equal(t, 1, countEvents(s, claim, "AutoGrow"))
}

func TestOwnedClaimsAreLeftAlone(t *testing.T) {
	s := scene.New(t)
	class := s.Class("headroom", "eager", func(class *storage.StorageClass) {
		class.Annotations = map[string]string{autogrow.LimitAnnotation: "1200Mi", autogrow.AtAnnotation: "50Gi"}
	})
	tf := newTofu(t, s, "class="+class)
	rig.Must(tf.apply("1G"))(t)

	// A real Helm release.
	chart := t.TempDir()
	helmLabel := func(claim *core.PersistentVolumeClaim) {
		claim.Labels = map[string]string{"app.kubernetes.io/managed-by": "Helm"}
	}
	writeChart(t, chart, scene.ClaimOf("helm", class, "128Mi", helmLabel))
	rig.Must(scene.Cluster.Run(s.Ctx, "helm", "install", "--namespace", s.Namespace, "app", chart))(t)

	// The marks that the other owners leave on a claim.
	marked := func(name, manager string, labels, annotations map[string]string) string {
		claim := scene.ClaimOf(name, class, "128Mi")
		claim.Labels, claim.Annotations = labels, annotations
		rig.Must(scene.Client.CoreV1().PersistentVolumeClaims(s.Namespace).Create(s.Ctx, claim, meta.CreateOptions{FieldManager: manager}))(t)
		return name
	}
	argo := map[string]string{"argocd.argoproj.io/tracking-id": "shop:/PersistentVolumeClaim:shop/argo"}
	flux := map[string]string{"kustomize.toolkit.fluxcd.io/name": "apps", "kustomize.toolkit.fluxcd.io/namespace": "flux-system"}
	owned := map[string]string{
		"data": "Terraform or OpenTofu", "helm": "Helm",
		marked("argo", "argocd-controller", nil, argo):    "Argo CD",
		marked("flux", "kustomize-controller", flux, nil): "Flux",
		marked("strimzi", "fabric8-kubernetes-client", map[string]string{"strimzi.io/cluster": "events", "strimzi.io/kind": "Kafka"}, nil): "Strimzi",
	}
	free := []string{
		marked("cnpg", "manager", map[string]string{"cnpg.io/cluster": "db", "cnpg.io/pvcRole": "PG_DATA"}, argo),
		marked("allowed", "kustomize-controller", flux, map[string]string{autogrow.ManagedAnnotation: "True"}),
	}
	s.NewPod("writer", s.PodSpec("", append(free, "data", "helm", "argo", "flux", "strimzi")...))
	_, fromTemplate := s.StatefulSet("db", 1, scene.ClaimOf("data", class, "128Mi", func(claim *core.PersistentVolumeClaim) { claim.Labels = flux }))

	s.AwaitCapacity("1200Mi", append(free, fromTemplate...)...)
	for claim, owner := range owned {
		s.AwaitEvent(claim, "AutoGrowSkipped: "+owner+" applies", "raise")
		require.Zero(t, countEvents(s, claim, "AutoGrow"), claim)
	}
	require.EqualValues(t, 1e9, requested(s, "data"))
	tf.requireEmptyPlan(t, "1G")
	require.ErrorContains(t, pluginFails(t, s, "resize", "pvc/data", "2G"), "Terraform or OpenTofu applies its size")
	require.Contains(t, plugin(t, s, "resize", "pvc/helm", "200Mi", "--force"), "has 200Mi after")
}

func TestHealthReachesTheClaim(t *testing.T) {
	s := scene.New(t)
	sick, lost := s.NewClaim("sick", "headroom", "64Mi"), s.NewClaim("lost", s.Class("headroom", "immediate", scene.Immediate), "16Mi")
	pod := s.Run("writer", node1, sick)
	device := spoilExt4(s, pod, sick)
	s.AwaitEvent(sick, "VolumeDamaged: ext4 has recorded errors")
	require.Contains(t, plugin(t, s, "status"), "ext4 has recorded errors")
	written := pod.Delete()
	s.Eventually("the volume is unstaged", func() bool { return !strings.Contains(s.OnNode(node1, "cat", "/proc/mounts"), device+" ") })
	s.Run("writer", "", sick).RequireFound(written)
	s.AwaitEvent(sick, "VolumeHealthy:")

	id := s.Volume(lost).Spec.CSI.VolumeHandle
	s.OnNode(s.NodeOf(lost), "rm", "/var/lib/headroom/volumes/"+id[len(id)-32:]+"/image")
	s.AwaitEvent(lost, "VolumeMissing: its image is missing")
	require.Equal(t, 1, countEvents(s, lost, "VolumeMissing"))
}
