package cluster

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/headroom-csi/headroom/tests/lab"
)

// KubernetesVariable chooses the release of Kubernetes, such as 1.30.
const KubernetesVariable = "HEADROOM_LAB_KUBERNETES"

func condaPackages() []string {
	release := cmp.Or(os.Getenv(KubernetesVariable), "1.34")
	return []string{
		"kubernetes-server=" + release, "kubernetes-node=" + release, "kubernetes-client=" + release, "etcd", "coredns",
		"kubernetes-helm=4.2.0", "opentofu", "terraform-provider-kubernetes",
	}
}

// promtoolPackage is Debian's. Installing it would start a server.
const promtoolPackage = "prometheus"

// Tools returns a directory whose bin has Kubernetes, helm, tofu and promtool.
func Tools(ctx context.Context) (string, error) {
	dir, err := lab.Cached(ctx, "tools-"+lab.Digest(append(condaPackages(), promtoolPackage)...), func(dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil {
			return errors.New("the test cluster gets Kubernetes from conda-forge with micromamba, which is not on PATH: " +
				"install it as the Mamba user guide describes (it is one static binary)")
		}
		_, err := lab.Command(ctx, append([]string{"micromamba", "create", "-y", "-q", "-p", filepath.Join(dir, "env"), "--override-channels", "-c", "conda-forge"}, condaPackages()...)...)
		return cmp.Or(err, lab.UnpackPackages(ctx, dir, promtoolPackage), os.Rename(dir+"/usr/bin/promtool", dir+"/env/bin/promtool"))
	})
	return filepath.Join(dir, "env"), err
}

const crdDir = "crds"

// sidecars builds the stock sidecars and the snapshot controller at the versions in sidecars/go.mod, and puts the CRDs beside them.
func sidecars(ctx context.Context, source string) (string, error) {
	module := filepath.Join(source, "tests", "cluster", "sidecars")
	pins, err := os.ReadFile(filepath.Join(module, "go.mod"))
	if err != nil {
		return "", err
	}
	return lab.Cached(ctx, "sidecars-"+lab.Digest(string(pins)), func(dir string) error {
		build := exec.CommandContext(ctx, "go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", dir+"/", "tool")
		build.Dir, build.Env = module, append(os.Environ(), "CGO_ENABLED=0")
		_, err := lab.Output(build)
		client, listErr := lab.Command(ctx, "go", "-C", module, "list", "-m", "-f", "{{.Dir}}", "github.com/kubernetes-csi/external-snapshotter/client/v8")
		return cmp.Or(err, listErr, os.CopyFS(filepath.Join(dir, crdDir), os.DirFS(strings.TrimSpace(client)+"/config/crd")))
	})
}

// Source returns the root of the checkout.
func Source(ctx context.Context) (string, error) {
	module, err := lab.Command(ctx, "go", "env", "GOMOD")
	return filepath.Dir(strings.TrimSpace(module)), err
}
