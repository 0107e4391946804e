package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	headroom "github.com/headroom-csi/headroom/pkg/plugin"
	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

func pluginCommand(ctx context.Context, s *scene.Scene, args ...string) *exec.Cmd {
	return scene.Cluster.Command(ctx, append(append([]string{"kubectl", "headroom"}, args...), "--namespace", s.Namespace)...)
}

func plugin(t *testing.T, s *scene.Scene, args ...string) string {
	t.Helper()
	return rig.Must(lab.Output(pluginCommand(s.Ctx, s, args...)))(t)
}

func exitCode(err error) int {
	if exit := (*exec.ExitError)(nil); errors.As(err, &exit) {
		return exit.ExitCode()
	}
	return 0
}

func pluginFails(t *testing.T, s *scene.Scene, args ...string) error {
	t.Helper()
	_, err := lab.Output(pluginCommand(s.Ctx, s, args...))
	require.Equal(t, 1, exitCode(err), "%v", err)
	return err
}

// report runs a command that may exit with 2, and returns its JSON.
func report[T any](t *testing.T, s *scene.Scene, args ...string) (result T, code int) {
	t.Helper()
	output, err := lab.Output(pluginCommand(s.Ctx, s, append(args, "-o", "json")...))
	require.Contains(t, []int{0, 2}, exitCode(err), "%v", err)
	require.NoError(t, json.Unmarshal([]byte(output), &result))
	return result, exitCode(err)
}

// findings returns doctor's findings of one check.
func findings(t *testing.T, s *scene.Scene, check string) (text string) {
	t.Helper()
	diagnosis, _ := report[repair.Diagnosis](t, s, "doctor")
	for _, finding := range diagnosis.Findings {
		if finding.Check == check {
			text += finding.Object + ": " + finding.Problem + "; " + finding.Fix + "\n"
		}
	}
	return text
}

func writeChart(t *testing.T, dir string, claim *core.PersistentVolumeClaim) {
	t.Helper()
	claim.TypeMeta = meta.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"}
	require.NoError(t, os.Mkdir(dir+"/templates", 0o700))
	require.NoError(t, os.WriteFile(dir+"/Chart.yaml", []byte("{apiVersion: v2, name: app, version: 1.0.0}"), 0o600))
	require.NoError(t, os.WriteFile(dir+"/templates/claim.yaml", rig.Must(json.Marshal(claim))(t), 0o600))
}

func TestStatusAndResize(t *testing.T) {
	s := scene.New(t)
	s.NewClaim("data", "headroom-lvm", "1Gi")
	s.NewClaim("wal", "headroom", "256Mi")
	pod := s.Run("writer", node1, "data", "wal")
	require.NoError(t, pod.Fill("wal", 1, 100*size.MiB))
	runDocumented(t, s, "README.md", "grow-limit")
	shown := runDocumented(t, s, "README.md", "kubectl headroom status")
	t.Log("\n" + shown)
	require.Regexp(t, `(?m)^node-1 +lvm +12Gi +1Gi +1Gi +11Gi +ok$`, shown)
	require.Regexp(t, `(?m)^data +node-1 +1Gi +\[\.{10}\] +0% +10Gi +ok$`, shown)
	require.Regexp(t, `(?m)^wal +node-1 +256Mi +\[#{4}\.{6}\] +4\d% +- +ok$`, shown)
	require.NotContains(t, shown, "\x1b")
	require.Regexp(t, s.Namespace+` +data .* headroom-lvm +lvm +ext4 +pvc-`, plugin(t, s, "status", "-A", "-o", "wide"))
	require.Contains(t, plugin(t, s, "status", "-o", "yaml"), "limit: 10737418240")
	require.Contains(t, rig.Must(scene.Cluster.Run(s.Ctx, scene.Cluster.Plugin(), "__complete", "resize", "-n", s.Namespace, ""))(t), "pvc/wal\n")

	require.Contains(t, plugin(t, s, "resize", "pvc/data", "2Gi", "--dry-run"), "(dry run)")
	require.ErrorContains(t, pluginFails(t, s, "resize", "pvc/data", "13Gi"), "the largest size that fits is 12Gi")
	require.ErrorContains(t, pluginFails(t, s, "resize", "pvc/data", "500Mi"), "never shrinks")
	require.ErrorContains(t, pluginFails(t, s, "resize", "pvc/data", "2GB"), "ambiguous")
	require.Equal(t, size.GiB, requested(s, "data"))
	runDocumented(t, s, "docs/plugin.md", "resize pvc/data 2Gi")
	require.Equal(t, "4608Mi", s.Claim("data").Status.Capacity.Storage().String())

	s.Request("100Gi", "data")
	s.Eventually("it is refused", func() bool { return autogrow.Refused(s.Claim("data")) })
	require.Contains(t, plugin(t, s, "status"), `stuck growing to 100Gi: on node "node-1": 100Gi does not fit`)
	require.Contains(t, findings(t, s, "StuckResize"), "resize pvc/data 4608Mi")
	plugin(t, s, "resize", "pvc/data", "4608Mi")
	s.AwaitCapacity("4609Mi", "data")

	s.Kubectl("create", "quota", "storage", "--hard=requests.storage=5Gi")
	s.Eventually("the quota counts", func() bool { return strings.Contains(s.Kubectl("get", "quota"), "4865Mi/5Gi") })
	require.ErrorContains(t, pluginFails(t, s, "resize", "pvc", "wal", "+1Gi"), `the ResourceQuota "storage" allows it at most 511Mi`)

	// A user who may only read the namespace's claims.
	s.Kubectl("create", "role", "reader", "--verb=get,list", "--resource=pvc")
	s.Kubectl("create", "rolebinding", "reader", "--role=reader", "--user=reader")
	seen, code := report[headroom.Status](t, s, "status", "--as=reader")
	require.Len(t, seen.Claims, 2)
	require.Empty(t, seen.Pools)
	require.Len(t, seen.Unchecked, 5)
	require.Equal(t, 2, code)
	require.Equal(t, []string{"unknown"}, seen.Claims[0].Notes)
	brief, _ := pluginCommand(s.Ctx, s, "doctor", "--as=reader").CombinedOutput()
	require.Regexp(t, "^The check is incomplete.\nNot checked, for lack of rights: .*\n$", string(brief))
	require.ErrorContains(t, pluginFails(t, s, "resize", "pvc/wal", "300Mi", "--as=reader"), `cannot patch resource "persistentvolumeclaims"`)
	require.ErrorContains(t, pluginFails(t, s, "orphans", "--as=reader"), "forbidden")
	pod.RequireUndisturbed()
}

// killAfter returns a kubeconfig that leads through a proxy, which calls kill once that many changes have been made.
func killAfter(t *testing.T, changes int64, kill func()) string {
	t.Helper()
	config := rig.Must(clientcmd.BuildConfigFromFlags("", scene.Cluster.Kubeconfig()))(t)
	config.NextProtos = []string{"http/1.1"}
	proxy := httputil.NewSingleHostReverseProxy(rig.Must(url.Parse(config.Host))(t))
	var (
		made atomic.Int64
		once sync.Once
	)
	proxy.Transport, proxy.ModifyResponse = rig.Must(rest.TransportFor(config))(t), func(response *http.Response) error {
		if response.Request.Method != http.MethodGet && response.StatusCode/100 == 2 && made.Add(1) >= changes {
			once.Do(kill)
			return errors.New("the caller is dead")
		}
		return nil
	}
	server, path := httptest.NewServer(proxy), filepath.Join(t.TempDir(), "kubeconfig")
	t.Cleanup(server.Close)
	require.NoError(t, clientcmd.WriteToFile(api.Config{
		Clusters: map[string]*api.Cluster{"p": {Server: server.URL}}, Contexts: map[string]*api.Context{"p": {Cluster: "p"}}, CurrentContext: "p",
	}, path))
	return path
}

func TestResizeStatefulSet(t *testing.T) {
	s := scene.New(t)
	pods, claims := s.StatefulSet("db", 3, scene.ClaimOf("data", "headroom", "128Mi"))
	// With this policy, a careless delete would take the claims along.
	s.Kubectl("patch", "statefulset", "db", "--patch", `{"spec":{"persistentVolumeClaimRetentionPolicy":{"whenDeleted":"Delete"}}}`)
	revision := s.Kubectl("get", "statefulset", "db", "--output=jsonpath={.status.updateRevision}")
	requireResized := func(bytes int64) {
		t.Helper()
		sets := rig.Must(scene.Client.AppsV1().StatefulSets(s.Namespace).List(s.Ctx, meta.ListOptions{}))(t).Items
		require.Len(t, sets, 1)
		require.Equal(t, bytes, autogrow.Request(&sets[0].Spec.VolumeClaimTemplates[0]))
		for _, claim := range claims {
			require.Equal(t, bytes, autogrow.Capacity(s.Claim(claim)))
		}
		s.Kubectl("wait", "--for=jsonpath={.status.updatedReplicas}=3", "statefulset/db")
		require.Equal(t, revision, s.Kubectl("get", "statefulset", "db", "--output=jsonpath={.status.updateRevision}"))
	}
	plugin(t, s, "resize", "statefulset/db", "256Mi", "--dry-run")
	requireResized(128 * size.MiB)
	runDocumented(t, s, "docs/plugin.md", "resize statefulset/db")
	bytes := 192 * size.MiB
	requireResized(bytes)

	for step := int64(1); ; step++ {
		ctx, kill := context.WithCancel(s.Ctx)
		_, err := lab.Output(pluginCommand(ctx, s, "resize", "sts/db", "+64Mi", "--kubeconfig", killAfter(t, step, kill)))
		killed := ctx.Err() != nil
		kill()
		left := s.Kubectl("get", "statefulset", "--output=name")
		require.NotEmpty(t, left, "neither the StatefulSet nor its stand-in is left after step %d", step)
		if bytes += 64 * size.MiB; strings.Contains(left, "resize") {
			plugin(t, s, "resize", "sts/db", "+64Mi")
		}
		if requireResized(bytes); !killed {
			require.NoError(t, err)
			require.GreaterOrEqual(t, step, int64(8))
			break
		}
	}
	s.Kubectl("scale", "statefulset", "db", "--replicas=4")
	for _, pod := range append(pods, s.Await("db-3", "data")) {
		pod.RequireSees(size.Format(bytes))
		pod.RequireUndisturbed()
	}

	s.Kubectl("annotate", "statefulset", "db", "meta.helm.sh/release-name=db")
	warned := rig.Must(pluginCommand(s.Ctx, s, "resize", "sts/db", "+10%", "--dry-run").CombinedOutput())(t)
	require.Contains(t, string(warned), "Warning: Helm manages statefulset/db")
}

func TestDoctor(t *testing.T) {
	s := scene.New(t)
	s.Eventually("the pool is empty", func() bool { return s.Capacity("headroom-lvm", node1) > 10*size.GiB })
	healthy, code := report[repair.Diagnosis](t, s, "doctor")
	require.Zero(t, code)
	require.Len(t, healthy.Findings, 1)
	require.True(t, healthy.Findings[0].Advice)

	fixed := s.Class("headroom", "fixed", func(class *storage.StorageClass) { class.AllowVolumeExpansion = nil })
	s.Class("headroom", "lost", func(class *storage.StorageClass) { class.Parameters["pool"] = "nowhere" })
	s.NewClaim("classless", "", "16Mi", func(claim *core.PersistentVolumeClaim) { claim.Spec.StorageClassName = nil })
	big, small := s.NewClaim("big", "headroom-lvm", "10Gi", limit("100Gi")), s.NewClaim("small", fixed, "16Mi", limit("lots"))
	s.Run("first", node1, big, small)
	s.Grow("11Gi", big)
	s.NewPod("split", s.PodSpec("", big, s.NewClaim("second", "headroom-lvm", "2Gi")))

	for check, phrase := range map[string]string{
		"ClassWithoutExpansion": "kubectl patch storageclass " + fixed,
		"ClassWithoutPool":      `"nowhere"`,
		"NoDefaultClass":        "is-default-class=true",
		"PoolFull":              `pool "lvm" on node/node-1: it has no room for a new volume, and 1Gi for growth`,
		"LimitsAbovePool":       "allow 89Gi of growth, and it has 1Gi",
		"BadAnnotation":         `"lots"`,
		"SplitPod":              `its claim big ties it to node "node-1", where second needs 2Gi and pool "lvm" has 0`,
	} {
		require.Contains(t, findings(t, s, check), phrase)
	}
	require.ErrorContains(t, pluginFails(t, s, "resize", "pvc/small", "32Mi"), "does not allow expansion")

	output, err := lab.Output(pluginCommand(s.Ctx, s, "doctor"))
	require.Equal(t, 2, exitCode(err))
	_, fix, _ := strings.Cut(output, "its claims cannot grow\n  fix: ")
	rig.Must(scene.Cluster.Run(s.Ctx, "sh", "-c", strings.Split(fix, "\n")[0]))(t)
	require.Empty(t, findings(t, s, "ClassWithoutExpansion"))
}

// forgetVolume removes a claim and its PersistentVolume and leaves the data, as the loss of a cluster would.
func forgetVolume(s *scene.Scene, claim string) *core.PersistentVolume {
	pv := s.Volume(claim)
	s.Kubectl("patch", "pv", pv.Name, "--patch", `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
	s.Kubectl("delete", "pvc", claim)
	s.Kubectl("delete", "pv", pv.Name)
	return pv
}

func TestOrphansAndAdoptionInANewCluster(t *testing.T) {
	s := scene.New(t)
	s.NewClaim("data", "headroom", "64Mi")
	s.NewClaim("raw", "headroom-thin", "16Mi", scene.Block)
	s.NewClaim("junk", "headroom-lvm", "16Mi")
	written := s.Run("writer", node1, "data", "raw", "junk").Delete()
	require.ErrorContains(t, pluginFails(t, s, "orphans", "--delete", s.Volume("junk").Name, "--yes"), "0 orphans")
	data, raw, junk := forgetVolume(s, "data"), forgetVolume(s, "raw"), forgetVolume(s, "junk")
	found, code := report[repair.Orphans](t, s, "orphans")
	require.Equal(t, 2, code)
	require.Len(t, found.Volumes, 3)

	require.ErrorContains(t, pluginFails(t, s, "orphans", "--delete", junk.Name), "not confirmed")
	require.Len(t, logicalVolumes(s, node1, "junk"), 1)
	typed := pluginCommand(s.Ctx, s, "orphans", "--delete", junk.Name)
	typed.Stdin = strings.NewReader(junk.Name + "\n")
	rig.Must(lab.Output(typed))(t)
	require.Empty(t, logicalVolumes(s, node1, "junk"))

	runDocumented(t, s, "docs/recovery.md", `adopt "$NODE"`+"\n", "NODE="+node1)
	s.NewClaim("data", "headroom", "64Mi")
	s.NewClaim("raw", "headroom-thin", "16Mi", scene.Block)
	s.Run("heir", "", "data", "raw").RequireFound(written)
	s.Grow("128Mi", "data", "raw")
	_, code = report[repair.Orphans](t, s, "orphans")
	require.Zero(t, code)
	for _, pv := range []*core.PersistentVolume{data, raw} {
		s.Kubectl("patch", "pv", pv.Name, "--patch", `{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`)
	}
}

func TestDiskMovesToAnotherNodeAndANodeIsReimaged(t *testing.T) {
	s := scene.New(t)
	const dir = "/var/lib/moving"
	t.Cleanup(func() { s.OnNode(node1, "rm", "-rf", dir); s.OnNode(node2, "rm", "-rf", dir) })
	s.Upgrade("--set-json", `pools=[{"name":"default","type":"loop","dir":"`+dir+`"}]`, "--set-json", `storageClasses=[{"name":"headroom"}]`)
	t.Cleanup(func() {
		// Before the pool is taken away again.
		s.Kubectl("delete", "statefulset,pod,pvc", "--all")
		s.Eventually("the volumes are deleted", func() bool { return s.Kubectl("get", "pv", "--output=name") == "" })
	})
	s.Kubectl("cordon", node1)
	written := s.Run("writer", node2, s.NewClaim("moved", "headroom", "16Mi")).Delete()
	s.AwaitSnapshots(s.NewSnapshot("nightly", "headroom", "moved"))
	s.Kubectl("uncordon", node1)
	s.Kubectl("cordon", node2)
	pods, claims := s.StatefulSet("db", 1, scene.ClaimOf("data", "headroom", "16Mi"))
	s.Kubectl("uncordon", node2)
	lostClaim := s.Claim(claims[0]).UID
	require.ErrorContains(t, pluginFails(t, s, "retire", node1, "--yes"), "nothing to retire")

	// node-1 loses its pool and gets the disk of node-2, which starts afresh.
	disk := rig.Must(scene.Cluster.OnNode(s.Ctx, node2, "sh", "-c", fmt.Sprintf("cd %s && tar --sparse -cz . && rm -rf ./*", dir)))(t)
	rig.Must(scene.Cluster.OnNodeWithInput(s.Ctx, node1, []byte(disk), "sh", "-c", fmt.Sprintf("cd %s && rm -rf ./* && tar -xz", dir)))(t)
	s.Driver("delete", "pod", "--selector=app.kubernetes.io/component=node")
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	s.Eventually("both nodes are back", func() bool { return findings(t, s, "NodeNotConnected") == "" })
	s.AwaitEvent(claims[0], "PoolUnavailable:")

	require.ErrorContains(t, pluginFails(t, s, "retire", node2, "--yes"), "its data is reachable")
	plugin(t, s, "adopt", node1)
	heir := s.Run("heir", "", "moved")
	s.Run("restorer", node1, s.NewClaim("restored", "headroom", "16Mi", scene.FromSnapshot("nightly")))
	s.Kubectl("delete", "volumesnapshot", "nightly", "--timeout=2m")
	require.Equal(t, node1, heir.Node)
	heir.RequireFound(written)
	s.Grow("32Mi", "moved")

	awaitSuccessor := func(of string) (uid string) {
		s.Eventually("the replica has a new pod", func() bool {
			var err error
			uid, err = s.Try("get", "pod", "db-0", "--output=jsonpath={.metadata.uid}")
			return err == nil && uid != of
		})
		return uid
	}
	require.ErrorContains(t, pluginFails(t, s, "retire", node1, "--yes"), "running pod")
	s.Kubectl("delete", "pod", "db-0", "--wait=false")
	waiting := awaitSuccessor(string(pods[0].UID))
	lostPool := poolIDOf(t, s, claims[0])
	require.ErrorContains(t, pluginFails(t, s, "retire", node1, "--yes"), "--lost-pool "+lostPool)
	require.ErrorContains(t, pluginFails(t, s, "retire", node1, "--lost-pool", lostPool), "not confirmed")
	require.Contains(t, runDocumented(t, s, "docs/recovery.md", "--lost-pool", "NODE="+node1, "ID="+lostPool), "its pool is not on its node")
	awaitSuccessor(waiting)
	require.Zero(t, s.Await("db-0", "data").State("data").Found)
	require.NotEqual(t, lostClaim, s.Claim(claims[0]).UID)
	heir.RequireUndisturbed()
}

func TestRetireADeadNode(t *testing.T) {
	s := scene.New(t)
	s.Kubectl("cordon", node1)
	pods, claims := s.StatefulSet("db", 1, scene.ClaimOf("data", "headroom", "16Mi"))
	s.Kubectl("uncordon", node1)
	old := s.Volume(claims[0])
	powerOn := cutPower(t, s, node2)
	require.ErrorContains(t, pluginFails(t, s, "retire", node2, "--dry-run"), "is Ready")
	s.Kubectl("wait", "--for=condition=Ready=Unknown", "--timeout=2m", "node/"+node2)
	s.Eventually("doctor finds the node", func() bool { return strings.Contains(findings(t, s, "NodeNotConnected"), "headroom retire node-2") })

	require.Contains(t, runDocumented(t, s, "docs/recovery.md", `retire "$NODE" --yes`, "NODE="+node2), "its node is not connected")
	rebuilt := s.Await("db-0", "data")
	require.Equal(t, node1, rebuilt.Node)
	require.NotEqual(t, pods[0].UID, rebuilt.UID)

	// If the node does come back, its data is still there.
	powerOn()
	s.Eventually("the old volume is an orphan", func() bool {
		found, _ := report[repair.Orphans](t, s, "orphans")
		return len(found.Volumes) == 1
	})
	plugin(t, s, "orphans", "--delete", old.Name, "--yes")
}
