// Package conformance runs Kubernetes' own external storage tests against the chart. Run it with `make conformance`.
package conformance

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

var (
	focus = flag.String("focus", "", "run only the specs that match this")
	procs = flag.Int("procs", 6, "how many specs run at once")
)

func focusPattern() string { return "External.Storage.*(" + *focus + ")" }

func TestMain(m *testing.M) { scene.Main(m) }

// buildSuite returns a directory with the programs suite, ginkgo and agnhost.
func buildSuite(t *testing.T) string {
	t.Helper()
	var sources []string
	for _, name := range []string{"go.mod", "suite_test.go", "agnhost/main.go"} {
		sources = append(sources, string(rig.Must(os.ReadFile("suite/"+name))(t)))
	}
	return rig.Must(lab.Cached(t.Context(), "conformance-"+lab.Digest(sources...), func(dir string) error {
		build := func(command []string, target string) error {
			// Optimising would take longer than it saves.
			args := slices.Concat(command, []string{"-trimpath", "-buildvcs=false", "-gcflags=all=-N -l", "-ldflags=-s -w", target})
			cmd := exec.CommandContext(t.Context(), "go", args...)
			cmd.Dir, cmd.Env = "suite", append(os.Environ(), "CGO_ENABLED=0")
			_, err := lab.Output(cmd)
			return err
		}
		return cmp.Or(build([]string{"test", "-c", "-vet=off", "-o", dir + "/suite.test"}, "."),
			build([]string{"build", "-o", dir + "/"}, "tool"), build([]string{"build", "-o", dir + "/"}, "./agnhost"))
	}))(t)
}

// addImages gives the nodes a stand-in for each image that the suite names, and returns the file that points the suite to them.
func addImages(t *testing.T, programs string) string {
	t.Helper()
	const prefix, tools = "docker.io/library/", "agnhost:2.56"
	root := t.TempDir()
	// Some specs need a shell that does not prefer its own dd, and GNU's dd for direct I/O.
	rig.Must(scene.Cluster.Run(t.Context(), "deploy/image/collect", root, "dash", "dd"))(t)
	rig.Run(t, "cp", programs+"/agnhost", root)
	recipe := "FROM " + cluster.WorkloadImage + `
COPY . /
RUN ["/bin/busybox", "ln", "-sf", "/usr/sbin/dash", "/bin/sh"]
ENV PATH=/usr/sbin:/bin:/
ENTRYPOINT ["/agnhost"]
CMD ["pause"]`
	require.NoError(t, scene.Cluster.AddImage(t.Context(), tools, root, recipe))
	for name, like := range map[string]string{
		"jessie-dnsutils:1.7": tools, "busybox:1.37.0-1": cluster.WorkloadImage, "nginx:1.14-4": cluster.WorkloadImage, "pause:3.10.1": cluster.PauseImage,
	} {
		for _, node := range cluster.Nodes {
			rig.Must(scene.Cluster.OnNode(t.Context(), node, "ctr", "--namespace", "k8s.io", "images", "tag", "--force", prefix+like, prefix+name))(t)
		}
	}
	list := filepath.Join(t.TempDir(), "registries.yaml")
	require.NoError(t, os.WriteFile(list, fmt.Appendf(nil, "promoterE2eRegistry: %s\ngcRegistry: %[1]s\n", filepath.Clean(prefix)), 0o600))
	return list
}

func TestExternalStorage(t *testing.T) {
	programs, report := buildSuite(t), filepath.Join(scene.Cluster.Source, ".lab", "conformance.json")
	require.NoError(t, os.RemoveAll(report))
	args := []string{
		programs + "/ginkgo", "--no-color", "--timeout=150m", fmt.Sprint("--procs=", *procs), "--focus=" + focusPattern(),
		"--output-dir=" + filepath.Dir(report), "--json-report=" + filepath.Base(report),
	}
	for _, left := range leftOut {
		args = append(args, "--skip="+left.pattern)
	}
	cmd := scene.Cluster.Command(t.Context(), append(args, programs+"/suite.test", "--",
		"--storage.testdriver="+rig.Must(filepath.Abs("driver.yaml"))(t), "--kubeconfig="+scene.Cluster.Kubeconfig(), "--provider=skeleton")...)
	cmd.Env = append(cmd.Env, "KUBE_TEST_REPO_LIST="+addImages(t, programs))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	err := cmd.Run()
	checkReport(t, report)
	require.NoError(t, err)
}
