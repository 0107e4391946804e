package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/yaml"

	"github.com/headroom-csi/headroom/tests/lab"
)

// The images that every node has, besides the sidecars.
const (
	// WorkloadImage is busybox, with the program /workload.
	WorkloadImage = "busybox:stable"
	driverImage   = "headroom:latest"
	// PauseImage does nothing, for ever.
	PauseImage = "pause:lab"
)

// builder makes images with buildah, which needs no engine, and saves them as archives in out.
type builder struct{ store, source, out string }

func (b builder) buildah(ctx context.Context, args ...string) error {
	// Its mounts end with its namespace.
	_, err := lab.Command(ctx, append([]string{"unshare", "--mount", "buildah", "--root", b.store + "/root", "--runroot", b.store + "/run", "--storage-driver", "overlay"}, args...)...)
	return err
}

func (b builder) build(ctx context.Context, name, dir string, flags ...string) error {
	return b.buildah(ctx, append(append([]string{"build", "--isolation", "chroot", "--pull-never", "--tag", name}, flags...), dir)...)
}

// wrap builds an image from a recipe and the files in dir.
func (b builder) wrap(ctx context.Context, name, dir, recipe string) error {
	file := filepath.Join(b.out, "Containerfile")
	return cmp.Or(os.WriteFile(file, []byte(recipe), 0o600), b.build(ctx, name, dir, "--file", file))
}

func (b builder) archive(name string) string { return filepath.Join(b.out, lab.Digest(name)+".tar") }

func (b builder) save(ctx context.Context, name string) error {
	return b.buildah(ctx, "push", name, "docker-archive:"+b.archive(name)+":"+name)
}

// makeBases stands in for the Dockerfile's two base images, so that no registry is needed.
func (b builder) makeBases(ctx context.Context) error {
	if _, err := lab.Command(ctx, "mmdebstrap", "--variant=apt", "--quiet", "bookworm", b.store+"/base/debian.tar"); err != nil {
		return err
	}
	const goSettings = "ENV PATH=/go/root/bin:/usr/bin GOMODCACHE=/go/modules GOCACHE=/go/cache GOPROXY=off GOFLAGS=-buildvcs=false"
	if err := b.wrap(ctx, "lab-debian", b.store+"/base", "FROM scratch\nADD debian.tar /\nENV PATH=/usr/sbin:/usr/bin:/sbin:/bin"); err != nil {
		return err
	}
	return cmp.Or(b.wrap(ctx, "lab-go", b.out, "FROM lab-debian\n"+goSettings), os.RemoveAll(b.store+"/base"))
}

// buildDriver builds the project's Dockerfile, with the host's Go toolchain and caches.
func (b builder) buildDriver(ctx context.Context) error {
	if _, err := lab.Command(ctx, "go", "-C", b.source, "mod", "download"); err != nil {
		return err
	}
	dirs, err := lab.Command(ctx, "go", "env", "GOROOT", "GOMODCACHE", "GOCACHE")
	if err != nil {
		return err
	}
	flags := []string{"--layers", "--build-arg", "GO_IMAGE=lab-go", "--build-arg", "TOOLS_IMAGE=lab-debian", "--build-arg", "VERSION=test"}
	for i, dir := range strings.Split(strings.TrimSpace(dirs), "\n") {
		flags = append(flags, "--volume", dir+":/go/"+[]string{"root", "modules", "cache"}[i])
	}
	// A name keeps the slow stage from being pruned.
	return cmp.Or(b.build(ctx, "lab-tools", b.source, append(flags, "--target", "tools")...), b.build(ctx, driverImage, b.source, flags...), b.save(ctx, driverImage))
}

func (b builder) buildWorkload(ctx context.Context) error {
	root := filepath.Join(b.out, "workload")
	if err := cmp.Or(os.MkdirAll(root+"/bin", 0o755), os.MkdirAll(root+"/tmp", 0o755), os.Chmod(root+"/tmp", 0o777|os.ModeSticky)); err != nil {
		return err
	}
	_, copyErr := lab.Command(ctx, "cp", "/bin/busybox", root+"/bin/")
	applets, err := lab.Command(ctx, "/bin/busybox", "--list")
	for _, applet := range strings.Fields(applets) {
		_ = os.Symlink("busybox", filepath.Join(root, "bin", applet))
	}
	const recipe = "FROM scratch\nCOPY . /\nENV PATH=/bin\n"
	return cmp.Or(copyErr, err,
		b.wrap(ctx, PauseImage, root, recipe+`ENTRYPOINT ["sleep", "infinity"]`), b.save(ctx, PauseImage),
		lab.Program{Package: "tests/workload"}.Build(ctx, root+"/workload"),
		b.wrap(ctx, WorkloadImage, root, recipe+`CMD ["sh"]`), b.save(ctx, WorkloadImage))
}

// buildSidecars gives each sidecar the name that the chart has for it.
func (b builder) buildSidecars(ctx context.Context) error {
	dir, err := sidecars(ctx, b.source)
	if err != nil {
		return err
	}
	var values struct{ SidecarImages map[string]string }
	text, err := os.ReadFile(filepath.Join(b.source, Chart, "values.yaml"))
	if err := cmp.Or(err, yaml.Unmarshal(text, &values)); err != nil {
		return err
	}
	for _, name := range values.SidecarImages {
		program, _, _ := strings.Cut(path.Base(name), ":")
		if err := cmp.Or(b.wrap(ctx, name, dir, fmt.Sprintf("FROM scratch\nCOPY %s /\nENTRYPOINT [\"/%[1]s\"]", program)), b.save(ctx, name)); err != nil {
			return err
		}
	}
	return nil
}

func newBuilder(ctx context.Context, source, out string) (b builder, err error) {
	b = builder{source: source, out: out}
	b.store, err = lab.Cached(ctx, "images-1", func(dir string) error {
		b.store = dir
		return cmp.Or(os.Mkdir(dir+"/base", 0o755), b.makeBases(ctx))
	})
	return b, err
}

// AddImage builds an image from a recipe and the files in dir, and gives it to every running node.
func (c *Cluster) AddImage(ctx context.Context, name, dir, recipe string) error {
	b, err := newBuilder(ctx, c.Source, c.Dir)
	if err != nil {
		return err
	}
	if err := cmp.Or(b.wrap(ctx, name, dir, recipe), b.save(ctx, name)); err != nil {
		return err
	}
	archive, err := os.ReadFile(b.archive(name))
	for _, node := range Nodes {
		_, importErr := c.OnNodeWithInput(ctx, node, archive, "ctr", "--namespace", "k8s.io", "images", "import", "-")
		err = errors.Join(err, importErr)
	}
	return errors.Join(err, os.Remove(b.archive(name)))
}

// buildImages saves every image that the cluster needs in out.
func buildImages(ctx context.Context, source, out string) error {
	b, err := newBuilder(ctx, source, out)
	if err != nil {
		return err
	}
	for _, step := range []func(context.Context) error{b.buildDriver, b.buildWorkload, b.buildSidecars} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return b.buildah(ctx, "rmi", "--prune")
}

// importImages unpacks the archives into a containerd store. On the host that takes seconds, and in a guest minutes.
func importImages(ctx context.Context, system, archives, store string) error {
	// The nodes' programs need the nodes' libraries, which may be newer than the host's.
	libraries := system + "/usr/lib/x86_64-linux-gnu"
	loader := []string{libraries + "/ld-linux-x86-64.so.2", "--library-path", libraries}
	socket, config := filepath.Join(archives, "sock"), filepath.Join(archives, "config.toml")
	settings := fmt.Sprintf("version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\", \"io.containerd.internal.v1.opt\"]\nroot = %q\nstate = %q\n[grpc]\naddress = %q\n",
		store, filepath.Join(archives, "state"), socket)
	containerd := exec.CommandContext(ctx, loader[0], append(loader[1:], system+"/usr/bin/containerd", "--config", config)...)
	containerd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Unshareflags: syscall.CLONE_NEWNS}
	if err := cmp.Or(os.WriteFile(config, []byte(settings), 0o600), containerd.Start()); err != nil {
		return err
	}
	err := wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		_, err := os.Stat(socket)
		return err == nil, nil
	})
	files, _ := filepath.Glob(filepath.Join(archives, "*.tar"))
	for _, file := range files {
		_, importErr := lab.Command(ctx, append(loader, system+"/usr/bin/ctr", "--address", socket, "--namespace", "k8s.io", "images", "import", file)...)
		err = errors.Join(err, importErr)
	}
	return errors.Join(err, containerd.Process.Signal(syscall.SIGTERM), containerd.Wait())
}
