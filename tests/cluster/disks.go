package cluster

import (
	"cmp"
	"context"
	"embed"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
)

// A node is this release of Debian with these packages, as they come.
const (
	debianRelease  = "trixie"
	debianPackages = "systemd-sysv,udev,dbus,kmod,procps,iproute2,iptables,conntrack,lvm2,thin-provisioning-tools,e2fsprogs,xfsprogs," +
		"containerd,runc,containernetworking-plugins"
)

// nodeFiles is all that the administrator adds. Each {{name}} in them stands for a value of nodeValues.
//
//go:embed node
var nodeFiles embed.FS

func nodeValues(index int) *strings.Replacer {
	return strings.NewReplacer("{{name}}", Nodes[index], "{{address}}", nodeAddress(index), "{{pods}}", podNetwork(index),
		"{{gateway}}", hostAddress, "{{pause}}", PauseImage)
}

func debianSystem(ctx context.Context) (string, error) {
	return lab.Cached(ctx, "debian-"+lab.Digest(debianRelease, debianPackages), func(dir string) error {
		_, err := lab.Command(ctx, "unshare", "--mount", "mmdebstrap", "--quiet", "--variant=minbase", "--include="+debianPackages, debianRelease, dir)
		return err
	})
}

func (c *Cluster) makeDisks(ctx context.Context) error {
	root := c.path("root")
	defer func() { _ = os.RemoveAll(root) }()
	if err := c.installSoftware(ctx, root); err != nil {
		return err
	}
	for i, node := range Nodes {
		if err := c.configureNode(ctx, root, i); err != nil {
			return err
		}
		err := cmp.Or(
			lab.MakeDisk(c.path(node, "vda"), RootDiskSize, "mkfs.ext4", "-q", "-m", "0", "-E", "lazy_itable_init=1,lazy_journal_init=1", "-d", root),
			lab.MakeDisk(c.path(node, "vdb"), DataGroupSizes[i]+size.MiB),
			lab.MakeDisk(c.path(node, "vdc"), 41*size.GiB),
			lab.MakeDisk(c.path(node, "vdd"), 8*size.GiB+size.MiB),
		)
		if err != nil {
			return err
		}
	}
	return nil
}

// installSoftware fills root with Debian, the kernel's modules, Kubernetes and the images.
func (c *Cluster) installSoftware(ctx context.Context, root string) error {
	for _, command := range [][]string{
		{"cp", "--archive", c.System, root},
		{"cp", "--archive", c.Kernel + "/lib/modules", root + "/usr/lib"},
		{"cp", c.Tools + "/bin/kubelet", c.Tools + "/bin/kube-proxy", c.path("cluster"), root + "/usr/local/bin"},
		{"install", "-D", "--target-directory", root + "/etc/kubernetes", c.path("kube-proxy.kubeconfig")},
	} {
		if _, err := lab.Command(ctx, command...); err != nil {
			return err
		}
	}
	archives := c.path("images")
	defer func() { _ = os.RemoveAll(archives) }()
	if err := cmp.Or(os.Mkdir(archives, 0o755), buildImages(ctx, c.Source, archives)); err != nil {
		return err
	}
	return importImages(ctx, c.System, archives, root+"/var/lib/containerd")
}

func (c *Cluster) configureNode(ctx context.Context, root string, index int) error {
	err := fs.WalkDir(nodeFiles, "node", func(name string, entry fs.DirEntry, err error) error {
		target := filepath.Join(root, "etc", strings.TrimPrefix(name, "node"))
		if err != nil || entry.IsDir() {
			return cmp.Or(err, os.MkdirAll(target, 0o755))
		}
		text, err := nodeFiles.ReadFile(name)
		return cmp.Or(err, os.WriteFile(target, []byte(nodeValues(index).Replace(string(text))), 0o644))
	})
	_, copyErr := lab.Command(ctx, "cp", c.path(Nodes[index], "kubeconfig"), root+"/etc/kubernetes/kubelet.kubeconfig")
	_, enableErr := lab.Command(ctx, "chroot", root, "systemctl", "enable", "systemd-networkd", "volume-groups", "kubelet", "kube-proxy", "agent")
	return cmp.Or(err, copyErr, enableErr)
}
