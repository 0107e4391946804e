package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/tests/lab"
)

const kubeletSettings = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
clusterDNS: [` + hostAddress + `]
clusterDomain: cluster.local
resolvConf: ""
makeIPTablesUtilChains: false
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
`

// crun starts a container in a fraction of runc's time under emulation.
const containerdSettings = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "` + pauseImage + `"
  disable_apparmor = true
  cni.bin_dir = "%[1]s/usr/lib/cni"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    options.BinaryName = "%[1]s/usr/bin/crun"
`

const networkSettings = `{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "dataDir": "/run/cni", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}]}}]}`

// Node is the job of a node's guest. It runs containerd and kubelet, and the programs that OnNode sends.
func (c *Cluster) Node(ctx context.Context, name string) error {
	index := slices.Index(Nodes, name)
	if err := cmp.Or(os.Setenv("PATH", c.Runtime+"/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"), c.prepareNode(ctx, index)); err != nil {
		return err
	}
	if err := prepareGroups(ctx); err != nil {
		return err
	}
	program(lab.GuestShared+"/containerd.log", "/", "containerd", "--config=/run/containerd.toml").start()
	program(lab.GuestShared+"/kubelet.log", "/", c.Tools+"/bin/kubelet", "--config=/run/kubelet.yaml", "--kubeconfig="+lab.GuestShared+"/kubeconfig",
		"--node-ip="+nodeAddress(index), "--housekeeping-interval=30s").start()

	return http.ListenAndServe(agentPort, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var args []string
		if err := json.NewDecoder(r.Body).Decode(&args); err != nil || len(args) == 0 {
			http.Error(w, "expected a command line", http.StatusBadRequest)
		} else if output, err := lab.Command(r.Context(), args...); err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
		} else {
			_, _ = io.WriteString(w, output)
		}
	}))
}

func (c *Cluster) prepareNode(ctx context.Context, index int) error {
	err := cmp.Or(
		unix.Sethostname([]byte(Nodes[index])),
		lab.MountAt("/sys/fs/cgroup", "cgroup2", "cgroup2", ""),
		lab.MountAt("/dev/pts", "devpts", "devpts", ""),
		lab.MountAt("/dev/shm", "tmpfs", "tmpfs", ""),
		lab.MountAt("/etc/cni/net.d", "tmpfs", "tmpfs", ""),
		// The root disk holds all of /var/lib, so the default pool shares a filesystem with kubelet.
		unix.Mount(lab.GuestScratch, "/var/lib", "", unix.MS_BIND, ""),
		// A power cut tears the network plugin's cache, and containerd then never restarts the pod.
		lab.MountAt("/var/lib/cni", "tmpfs", "tmpfs", ""),
		unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""),
		os.MkdirAll("/run/lock", 0o755),
		os.WriteFile("/run/kubelet.yaml", []byte(kubeletSettings), 0o600),
		os.WriteFile("/run/containerd.toml", fmt.Appendf(nil, containerdSettings, c.Runtime), 0o600),
		os.WriteFile("/etc/cni/net.d/pods.conflist", fmt.Appendf(nil, networkSettings, podNetwork(index)), 0o600),
		os.Setenv("LD_LIBRARY_PATH", filepath.Join(c.Runtime, "usr/lib/x86_64-linux-gnu")),
		forwardPackets(),
	)
	if err != nil {
		return err
	}
	return runAll(ctx, "modprobe -a virtio_net veth", "ip link set eth0 up",
		"ip address add "+nodeAddress(index)+"/24 dev eth0", "ip route add default via "+hostAddress)
}

// prepareGroups makes the volume groups at the first boot. Later boots activate nothing: that is the driver's job.
func prepareGroups(ctx context.Context) error {
	if runAll(ctx, "vgs thin") == nil {
		return nil
	}
	return runAll(ctx, "vgcreate data /dev/vdb", "vgcreate thin /dev/vdc", "lvcreate --type thin-pool --size 40g --name pool thin")
}
