package e2e

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	storage "k8s.io/api/storage/v1"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

// tofu runs the documented example with OpenTofu, for the claim "data".
type tofu struct {
	s         *scene.Scene
	dir       string
	variables []string
}

func newTofu(t *testing.T, s *scene.Scene, variables ...string) tofu {
	t.Helper()
	tf := tofu{s, t.TempDir(), append(variables, "namespace="+s.Namespace)}
	// The packaged provider is filed under Terraform's registry, and OpenTofu looks under its own.
	providers, err := filepath.Glob(scene.Cluster.Tools + "/plugins/*/hashicorp")
	require.NoError(t, err)
	require.Len(t, providers, 1)
	rig.Must(scene.Cluster.Run(s.Ctx, "cp", "deploy/kubernetes/examples/terraform/main.tf", tf.dir))(t)
	rig.Must(scene.Cluster.Run(s.Ctx, "mkdir", "-p", tf.dir+"/plugins/registry.opentofu.org"))(t)
	rig.Must(scene.Cluster.Run(s.Ctx, "cp", "-rs", providers[0], tf.dir+"/plugins/registry.opentofu.org/"))(t)
	rig.Must(tf.run("", "init", "-plugin-dir=plugins"))(t)
	return tf
}

func (tf tofu) run(size string, args ...string) (string, error) {
	cmd := scene.Cluster.Command(tf.s.Ctx, append(append([]string{"tofu"}, args...), "-no-color", "-input=false")...)
	cmd.Dir, cmd.Env = tf.dir, append(cmd.Env, "KUBE_CONFIG_PATH="+scene.Cluster.Kubeconfig(), "TF_VAR_size="+size)
	for _, variable := range tf.variables {
		cmd.Env = append(cmd.Env, "TF_VAR_"+variable)
	}
	return lab.Output(cmd)
}

func (tf tofu) apply(size string) (string, error) { return tf.run(size, "apply", "-auto-approve") }

func (tf tofu) requireEmptyPlan(t *testing.T, size string) {
	t.Helper()
	require.Contains(t, rig.Must(tf.run(size, "plan", "-detailed-exitcode"))(t), "No changes")
}

func TestTerraformGrowsInPlace(t *testing.T) {
	for name, variables := range map[string]func(*scene.Scene) []string{
		"first consumer": func(*scene.Scene) []string { return nil },
		"immediate": func(s *scene.Scene) []string {
			return []string{"class=" + s.Class("headroom-lvm", "immediate", scene.Immediate), "wait_until_bound=true"}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := scene.New(t)
			tf := newTofu(t, s, variables(s)...)
			if name == "immediate" {
				// Leave room on only one node.
				s.Eventually("the pool is empty", func() bool { return s.Capacity("headroom-lvm", node2) > 21<<30 })
				s.Volume(s.NewClaim("filler", s.Class("headroom-lvm", "filler", scene.Immediate), "21Gi", scene.Block))
			}
			rig.Must(tf.apply("1G"))(t)
			if name == "immediate" {
				require.EqualValues(t, "Bound", s.Claim("data").Status.Phase)
				require.Equal(t, node1, s.NodeOf("data"))
			}
			pod, uid := s.Run("writer", "", "data"), s.Claim("data").UID
			tf.requireEmptyPlan(t, "1G")

			require.Contains(t, rig.Must(tf.apply("2G"))(t), "0 added, 1 changed, 0 destroyed")
			s.AwaitCapacity("2G", "data")
			require.Equal(t, uid, s.Claim("data").UID)
			pod.RequireSees("2G")
			pod.RequireUndisturbed()
			tf.requireEmptyPlan(t, "2G")

			_, err := tf.apply("1G")
			require.ErrorContains(t, err, "prevent_destroy")
		})
	}
}

func TestTerraformOnAClassWithoutExpansion(t *testing.T) {
	s := scene.New(t)
	tf := newTofu(t, s, "class="+s.Class("headroom", "fixed", func(class *storage.StorageClass) { class.AllowVolumeExpansion = nil }))
	rig.Must(tf.apply("1G"))(t)
	pod, uid := s.Run("writer", "", "data"), s.Claim("data").UID
	_, err := tf.apply("2G")
	require.ErrorContains(t, err, "forbidden")
	require.Equal(t, uid, s.Claim("data").UID)
	pod.RequireSees("1G")
	pod.RequireUndisturbed()
}
