// Package chart tests what the chart renders, with no cluster.
package chart

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	apps "k8s.io/api/apps/v1"

	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/docs"
)

var update = flag.Bool("update", false, "write the plain manifests")

const checkout = "../.."

func run(t *testing.T, args ...string) (string, error) {
	t.Helper()
	tools, err := cluster.Tools(t.Context())
	require.NoError(t, err)
	return (&cluster.Cluster{Dir: t.TempDir(), Source: checkout, Tools: tools}).Run(t.Context(), args...)
}

func tryRender(t *testing.T, flags ...string) (string, error) {
	t.Helper()
	return run(t, append([]string{"helm", "template", "headroom", cluster.Chart}, flags...)...)
}

func render(t *testing.T, flags ...string) string {
	t.Helper()
	rendered, err := tryRender(t, flags...)
	require.NoError(t, err)
	return rendered
}

func TestManifestsMatchTheChart(t *testing.T) {
	const path = checkout + "/deploy/kubernetes/manifests/headroom.yaml"
	// Plain manifests cannot ask the cluster, and the snapshotter waits for its CRDs.
	rendered := render(t, "--set", "snapshots=true")
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(rendered), 0o644))
	}
	stored, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, rendered, string(stored), "run `make manifests`")
}

// Helm renders the notes of an upgrade too, though it does not print them here.
func TestAnUpgradeRendersTheSame(t *testing.T) {
	groups := `groups=[{"name":"nvme","pools":[{"name":"default","type":"lvm","vg":"nvme"}]},{"name":"none","pools":[]}]`
	require.Equal(t, render(t, "--set-json", groups), render(t, "--set-json", groups, "--is-upgrade"))
}

// nodePools returns the pools that the driver reads from each DaemonSet's arguments.
func nodePools(t *testing.T, rendered string) map[string][]pool.Spec {
	t.Helper()
	pools := map[string][]pool.Spec{}
	for _, set := range objects[apps.DaemonSet](t, rendered, "DaemonSet") {
		var texts []string
		for _, arg := range set.Spec.Template.Spec.Containers[0].Args {
			if text, ok := strings.CutPrefix(arg, "--pool="); ok {
				texts = append(texts, text)
			}
		}
		for _, volume := range set.Spec.Template.Spec.Volumes {
			require.False(t, volume.HostPath != nil && strings.HasPrefix(volume.HostPath.Path, "/etc"))
		}
		specs, err := pool.ParseSpecs(texts, size.Amount{})
		require.NoError(t, err)
		pools[set.Name] = specs
	}
	return pools
}

func TestShippedValuesRenderTheSameTwice(t *testing.T) {
	files, err := filepath.Glob(checkout + "/deploy/kubernetes/values/*.yaml")
	require.NoError(t, err)
	require.Len(t, files, 5)
	for _, file := range files {
		file = strings.TrimPrefix(file, checkout+"/")
		rendered := render(t, "--values", file)
		require.Equal(t, rendered, render(t, "--values", file))
		require.NotEmpty(t, nodePools(t, rendered)["headroom-node"])
		require.Equal(t, strings.Contains(file, "openshift"), !strings.Contains(rendered, "runAsUser: 65532"))
	}
}

func TestValuesReachTheDriver(t *testing.T) {
	pools := nodePools(t, render(t, "--set-json",
		`pools=[{"name":"Default","type":"loop","dir":"/mnt/my disk","size":20000000000,"thin":true,"overcommit":1.5,"reserve":0,"growth-reserve":"5%"}]`))
	require.Equal(t, []pool.Spec{{
		Name: "default", Type: "loop", Dir: "/mnt/my disk", Size: 2e10, Thin: true, Overcommit: 1.5, GrowthReserve: size.Amount{Percent: 5},
	}}, pools["headroom-node"])

	values := filepath.Join(t.TempDir(), "values.yaml")
	require.NoError(t, os.WriteFile(values, []byte(docs.Block(t, "docs/install.md", "groupLabel")), 0o600))
	pools = nodePools(t, render(t, "--values", values))
	require.Len(t, pools, 3)
	require.Equal(t, "nvme", pools["headroom-node-storage-large"][0].Group)
	require.Empty(t, pools["headroom-node-compute-small"])

	elsewhere := render(t, "--namespace", "storage", "--set", "node.kubeletDir=/data/kubelet/", "--set", "image.tag=20270102")
	require.Contains(t, elsewhere, `image: "headroom:20270102"`)
	for _, absent := range []string{"kind: Namespace", "headroom-system", "/var/lib/kubelet"} {
		require.NotContains(t, elsewhere, absent)
	}
}

func TestSnapshotsFollowTheCRDs(t *testing.T) {
	const withCRDs = "--api-versions=snapshot.storage.k8s.io/v1"
	for _, rendered := range []string{render(t), render(t, withCRDs, "--set", "snapshots=false")} {
		require.NotContains(t, strings.ToLower(rendered), "snapshot")
	}
	rendered := render(t, withCRDs)
	require.Contains(t, rendered, "csi-snapshotter")
	require.Contains(t, rendered, "kind: VolumeSnapshotClass")
	require.NotContains(t, render(t, withCRDs, "--set-json", "snapshotClasses=[]"), "kind: VolumeSnapshotClass")
}

func TestBadValuesAreRefused(t *testing.T) {
	for value, phrase := range map[string]string{
		`pool=[]`:          "pool",
		`freezeLimit="10"`: "freezeLimit",
		`pools=[{"name":"default","type":"lvm"}]`:                                                      "vg",
		`pools=[{"name":"default","type":"loop","dir":"/a","size":"1GB"}]`:                             "size",
		`pools=[{"name":"default","type":"loop","dir":"/a","overcommit":2}]`:                           "only a thin pool",
		`pools=[{"name":"default","type":"loop","dir":"/a"},{"name":"DEFAULT","type":"lvm","vg":"a"}]`: "two pools",
		`storageClasses=[{"name":"a","pool":"absent"}]`:                                                "which no node has",
		`storageClasses=[{"name":"a","fsType":"zfs"}]`:                                                 "fsType",
	} {
		_, err := tryRender(t, "--set-json", value)
		require.Error(t, err, value)
		_, said, _ := strings.Cut(err.Error(), "Error:")
		require.Contains(t, said, phrase)
	}
}

func TestDocumentedKustomization(t *testing.T) {
	dir := t.TempDir()
	source, err := filepath.Abs(checkout)
	require.NoError(t, err)
	require.NoError(t, os.Symlink(source, dir+"/headroom"))
	require.NoError(t, os.WriteFile(dir+"/kustomization.yaml", []byte(docs.Block(t, "docs/install.md", "newName")), 0o600))
	rendered, err := run(t, "kubectl", "kustomize", dir)
	require.NoError(t, err)
	require.Equal(t, 3, strings.Count(rendered, "image: registry.example/headroom:1\n"))
}
