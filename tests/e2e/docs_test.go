package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/docs"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

// runDocumented runs the one block of commands in a page that holds a phrase, as a user would paste it.
func runDocumented(t *testing.T, s *scene.Scene, page, phrase string, variables ...string) string {
	t.Helper()
	cmd := scene.Cluster.Command(s.Ctx, "bash", "-euo", "pipefail", "-c", docs.Block(t, page, phrase))
	// The test's namespace is the user's current one, except for Helm, which the docs leave in "default".
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	require.NoError(t, os.WriteFile(kubeconfig, rig.Must(os.ReadFile(scene.Cluster.Kubeconfig()))(t), 0o600))
	s.Kubectl("--kubeconfig", kubeconfig, "config", "set-context", "--current", "--namespace", s.Namespace)
	cmd.Env = append(append(cmd.Env, variables...), "KUBECONFIG="+kubeconfig, "HELM_NAMESPACE=default", "IMAGE=headroom", "TAG=latest")
	return rig.Must(lab.Output(cmd))(t)
}

func TestSmoke(t *testing.T) {
	s := scene.New(t)
	requireNoRestarts(t, s)
	output := runDocumented(t, s, "README.md", "examples/claim.yaml")
	require.Regexp(t, regexp.MustCompile(`(?m)^/dev/loop\d+ +4\.9G .* /data$`), output)
	require.Equal(t, "0", s.Kubectl("get", "pod", "app", "--output=jsonpath={.status.containerStatuses[0].restartCount}"))

	lvm, thin := s.NewClaim("lvm", "headroom-lvm", "128Mi"), s.NewClaim("thin", s.Class("headroom-thin", "xfs", scene.XFS), "128Mi")
	pod := s.Run("writer", "", lvm, thin)
	s.Grow("1G", lvm, thin)
	pod.RequireSees("1G")
	pod.RequireUndisturbed()
}
