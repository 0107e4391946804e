// Package cluster runs a real two-node Kubernetes cluster on one machine. The control plane
// runs on the host, in a network namespace of its own, and each node is a Debian system under QEMU.
package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
)

// Paths in the checkout, and where the chart installs.
const (
	Chart     = "deploy/kubernetes/chart"
	Values    = "deploy/kubernetes/values/lvm.yaml"
	Namespace = "headroom-system"
)

// DirVariable names the directory of a running cluster.
const DirVariable = "HEADROOM_CLUSTER_DIR"

// Nodes are the names of the nodes.
var Nodes = []string{"node-1", "node-2"}

// Each node has a root disk, the groups "data" and "thin", and SpareDisk.
const (
	RootDiskSize = 24 * size.GiB
	SpareDisk    = "/dev/vdd"
)

// DataGroupSizes differ, so that some claims fit on only one node.
var DataGroupSizes = []int64{12 * size.GiB, 24 * size.GiB}

// Cluster is a running cluster. Its directory holds all its state.
type Cluster struct {
	Dir string
	// Source is the checkout. The others are cached directories of programs.
	Source, Tools, System, Kernel, Sidecars string
	// Bare says that only etcd and the API server run.
	Bare bool
}

const descriptionFile = "cluster.json"

func (c *Cluster) path(parts ...string) string {
	return filepath.Join(append([]string{c.Dir}, parts...)...)
}

// Kubeconfig returns the file with which to reach the cluster.
func (c *Cluster) Kubeconfig() string { return c.path("kubeconfig") }

// Plugin returns the kubectl plugin, which is on the PATH of Command.
func (c *Cluster) Plugin() string { return c.path("bin", "kubectl-headroom") }

// Attach returns the cluster in dir.
func Attach(dir string) (*Cluster, error) {
	var c Cluster
	text, err := os.ReadFile(filepath.Join(dir, descriptionFile))
	return &c, cmp.Or(err, json.Unmarshal(text, &c))
}

// Lifetime says whether a cluster outlives the process that starts it.
type Lifetime bool

// The choices of Lifetime.
const (
	UntilDown       Lifetime = true
	WithThisProcess Lifetime = false
)

// Up starts a cluster and installs the driver, built from the checkout. On an error too, call Down.
func Up(ctx context.Context, lifetime Lifetime) (*Cluster, error) {
	c := &Cluster{}
	return c, c.up(ctx,
		step{"getting the programs", c.getPrograms},
		step{"building the nodes' disks", c.makeDisks},
		step{"booting", func(ctx context.Context) error { return c.boot(ctx, lifetime) }},
		step{"waiting for the nodes", c.AwaitNodes},
		step{"adding the snapshot CRDs", func(ctx context.Context) error { return c.SnapshotCRDs(ctx, "apply") }},
		step{"installing the driver", func(ctx context.Context) error { return c.Install(ctx) }})
}

// UpWithoutNodes is Up for an API server alone. It holds the chart's objects, and nothing acts on them.
func UpWithoutNodes(ctx context.Context) (*Cluster, error) {
	c := &Cluster{Bare: true}
	return c, c.up(ctx,
		step{"getting the programs", c.getPrograms},
		step{"booting", func(ctx context.Context) error { return c.boot(ctx, WithThisProcess) }},
		step{"installing the chart", func(ctx context.Context) error {
			_, err := c.Run(ctx, "helm", "install", "headroom", Chart)
			return err
		}})
}

type step struct {
	name string
	run  func(context.Context) error
}

func (c *Cluster) up(ctx context.Context, steps ...step) (err error) {
	if c.Dir, err = os.MkdirTemp("/var/tmp", "headroom-cluster-"); err != nil {
		return err
	}
	start := time.Now()
	for _, step := range steps {
		fmt.Printf("cluster: %s (at %s)\n", step.name, time.Since(start).Round(time.Second))
		if err := step.run(ctx); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	fmt.Printf("cluster: ready (at %s)\n", time.Since(start).Round(time.Second))
	return nil
}

func (c *Cluster) getPrograms(ctx context.Context) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("the test cluster needs root, for its network namespace and its images")
	}
	if c.Source, err = Source(ctx); err != nil {
		return err
	}
	if c.Tools, err = Tools(ctx); err != nil {
		return err
	}
	if c.System, err = debianSystem(ctx); err != nil {
		return err
	}
	if c.Kernel, err = lab.Kernel(ctx, cmp.Or(os.Getenv(lab.KernelVariable), "6.12")); err != nil {
		return err
	}
	if c.Sidecars, err = sidecars(ctx, c.Source); err != nil {
		return err
	}
	description, err := json.Marshal(c)
	return cmp.Or(err, os.WriteFile(c.path(descriptionFile), description, 0o600), c.writeSettings(),
		lab.Program{Package: "tests/cluster/cmd"}.Build(ctx, c.path("cluster")),
		lab.Program{Package: "cmd/kubectl-headroom"}.Build(ctx, c.Plugin()))
}

func (c *Cluster) boot(ctx context.Context, lifetime Lifetime) error {
	// A socket stays in the network namespace that made it, so this one is the way in.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	socket, err := listener.File()
	if err := errors.Join(err, listener.Close(), c.setEntrance(listener.Addr().String())); err != nil {
		return err
	}
	defer socket.Close()
	log, err := os.Create(c.path("daemon.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	daemon := exec.CommandContext(context.WithoutCancel(ctx), c.path("cluster"), "daemon", c.Dir)
	daemon.Stdout, daemon.Stderr, daemon.ExtraFiles = log, log, []*os.File{socket}
	// When the daemon ends, so does every process, mount and network device of the cluster.
	daemon.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNET, Unshareflags: syscall.CLONE_NEWNS}
	if lifetime == WithThisProcess {
		daemon.SysProcAttr.Pdeathsig = syscall.SIGKILL
	}
	if err := daemon.Start(); err != nil {
		return err
	}
	go func() { _ = daemon.Wait() }()
	return await(ctx, func(ctx context.Context) error {
		_, err := c.Run(ctx, "kubectl", "get", "--raw=/readyz")
		return err
	})
}

// await repeats a check until it passes, and otherwise returns its last error.
func await(ctx context.Context, check func(context.Context) error) (last error) {
	err := wait.PollUntilContextTimeout(ctx, time.Second, 5*time.Minute, true, func(ctx context.Context) (bool, error) {
		err := check(ctx)
		if ctx.Err() == nil {
			last = err
		}
		return err == nil, nil
	})
	if err == nil {
		return nil
	}
	return errors.Join(err, last)
}

// AwaitNodes waits until every node is Ready.
func (c *Cluster) AwaitNodes(ctx context.Context) error {
	return await(ctx, func(ctx context.Context) error {
		_, err := c.Run(ctx, append([]string{"kubectl", "wait", "--for=condition=Ready", "--timeout=20s", "node"}, Nodes...)...)
		return err
	})
}

// SnapshotCRDs applies or deletes the CRDs that the snapshot controller, a part of the control plane here, needs.
func (c *Cluster) SnapshotCRDs(ctx context.Context, verb string) error {
	_, err := c.Run(ctx, "kubectl", verb, "--kustomize", filepath.Join(c.Sidecars, crdDir))
	if err == nil && verb == "apply" {
		_, err = c.Run(ctx, "kubectl", "wait", "--for=condition=Established", "crd", "--all")
	}
	return err
}

// Install installs or upgrades the chart, with the test cluster's values and further flags, and waits for it.
func (c *Cluster) Install(ctx context.Context, flags ...string) error {
	if _, err := c.Run(ctx, append([]string{"helm", "upgrade", "--install", "headroom", Chart, "--values", Values}, flags...)...); err != nil {
		return err
	}
	return c.AwaitDriver(ctx)
}

// AwaitDriver waits until the driver's pods are up to date and ready.
func (c *Cluster) AwaitDriver(ctx context.Context) error {
	_, err := c.Run(ctx, "kubectl", "--namespace", Namespace, "rollout", "status", "--timeout=5m", "daemonset,statefulset")
	return err
}

// Command returns a command, to run in the checkout, that reaches this cluster and no other.
func (c *Cluster) Command(ctx context.Context, args ...string) *exec.Cmd {
	program := filepath.Join(c.Tools, "bin", args[0])
	if _, err := os.Stat(program); err != nil {
		program = args[0]
	}
	cmd := exec.CommandContext(ctx, program, args[1:]...)
	cmd.Dir = c.Source
	cmd.Env = []string{"PATH=" + c.path("bin") + ":" + filepath.Join(c.Tools, "bin") + ":" + lab.ToolPath(), "HOME=" + c.Dir, "KUBECONFIG=" + c.Kubeconfig()}
	return cmd
}

// Run runs Command and returns its output.
func (c *Cluster) Run(ctx context.Context, args ...string) (string, error) {
	return lab.Output(c.Command(ctx, args...))
}

func (c *Cluster) ask(ctx context.Context, path string, body []byte) (string, error) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", c.path(controlSocket))
	}}}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://daemon"+path, bytes.NewReader(body))
	if err != nil {
		return "", err
	}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer func() { _ = response.Body.Close() }()
	answer, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s %s", path, response.Status, answer)
	}
	return string(answer), err
}

// Kill ends a part of the control plane, such as kube-controller-manager, or cuts a node's power.
func (c *Cluster) Kill(ctx context.Context, part string) error {
	_, err := c.ask(ctx, "/kill/"+part, nil)
	return err
}

// Start starts what Kill ended.
func (c *Cluster) Start(ctx context.Context, part string) error {
	_, err := c.ask(ctx, "/start/"+part, nil)
	return err
}

// OnNode runs a program on a node, outside any container.
func (c *Cluster) OnNode(ctx context.Context, node string, args ...string) (string, error) {
	return c.OnNodeWithInput(ctx, node, nil, args...)
}

// OnNodeWithInput is OnNode for a program that reads its standard input.
func (c *Cluster) OnNodeWithInput(ctx context.Context, node string, input []byte, args ...string) (string, error) {
	body, err := json.Marshal(agentRequest{Args: args, Input: input})
	if err != nil {
		return "", err
	}
	return c.ask(ctx, "/run/"+node, body)
}

// SaveLogs copies the logs of the pods, the nodes and the control plane, and the cluster's events, to dir.
func (c *Cluster) SaveLogs(ctx context.Context, dir string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Minute)
	defer cancel()
	if err := cmp.Or(os.RemoveAll(dir), os.MkdirAll(dir, 0o755)); err != nil {
		return err
	}
	_, err := c.Run(ctx, "kubectl", "cluster-info", "dump", "--all-namespaces", "--output-directory", dir)
	state, _ := c.Run(ctx, "kubectl", "get", "pv,pvc,storageclass,csistoragecapacity", "--all-namespaces", "--output=yaml")
	err = errors.Join(err, os.WriteFile(filepath.Join(dir, "storage.yaml"), []byte(state), 0o644))
	for _, node := range Nodes {
		journal, _ := c.OnNode(ctx, node, "journalctl", "--no-pager", "--output=short-iso", "--lines=4000")
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, node+"-journal.log"), []byte(journal), 0o644))
	}
	for _, pattern := range []string{"*.log", "*/*.log"} {
		logs, _ := filepath.Glob(c.path(pattern))
		for _, log := range logs {
			text, _ := os.ReadFile(log)
			name := strings.ReplaceAll(strings.TrimPrefix(log, c.Dir+"/"), "/", "-")
			err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), text, 0o644))
		}
	}
	return err
}

// Down ends the cluster and removes its files.
func (c *Cluster) Down(ctx context.Context) error {
	// It fails if the daemon has gone already, and then so has all else.
	_, _ = c.ask(context.WithoutCancel(ctx), "/quit", nil)
	return os.RemoveAll(c.Dir)
}
