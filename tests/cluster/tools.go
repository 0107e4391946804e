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

var (
	condaPackages = []string{
		"kubernetes-server=1.34.3", "kubernetes-node=1.34.3", "kubernetes-client=1.34.3", "etcd", "coredns",
		"kubernetes-helm=4.2.0", "opentofu", "terraform-provider-kubernetes",
	}
	// These are unpacked and not installed, so that they cannot disturb a container engine on the host.
	runtimePackages = []string{"containerd", "crun", "libyajl2", "containernetworking-plugins"}
)

// promtoolPackage is Debian's. Installing it would start a server.
const promtoolPackage = "prometheus"

// Tools returns a directory whose bin has Kubernetes, helm, tofu and promtool.
func Tools(ctx context.Context) (string, error) {
	dir, err := lab.Cached(ctx, "tools-"+lab.Digest(append(condaPackages, promtoolPackage)...), func(dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil {
			return errors.New("the test cluster gets Kubernetes from conda-forge with micromamba, which is not on PATH: " +
				"install it as the Mamba user guide describes (it is one static binary)")
		}
		_, err := lab.Command(ctx, append([]string{"micromamba", "create", "-y", "-q", "-p", filepath.Join(dir, "env"), "--override-channels", "-c", "conda-forge"}, condaPackages...)...)
		return cmp.Or(err, lab.UnpackPackages(ctx, dir, promtoolPackage), os.Rename(dir+"/usr/bin/promtool", dir+"/env/bin/promtool"))
	})
	return filepath.Join(dir, "env"), err
}

func containerRuntime(ctx context.Context) (string, error) {
	return lab.Cached(ctx, "runtime-"+lab.Digest(runtimePackages...), func(dir string) error {
		return lab.UnpackPackages(ctx, dir, runtimePackages...)
	})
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
