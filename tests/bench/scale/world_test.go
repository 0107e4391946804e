// Package scale runs the real controller and sidecars against a real API server and 500 simulated nodes.
package scale

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	authentication "k8s.io/api/authentication/v1"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/headroom-csi/headroom/pkg/backend/backendtest"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/monitor"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Driver) }

// world is a cluster with no kubelet, in which the benchmark runs the controller pod's containers as processes.
type world struct {
	*testing.B
	cluster *cluster.Cluster
	config  *rest.Config
	client  *kubernetes.Clientset
	// pod is the chart's, for its arguments.
	pod       core.PodSpec
	dir, link string
	csi       csi.ControllerClient
	nodes     []*driver.Controller
}

func newWorld(b *testing.B) *world {
	b.Helper()
	slog.SetLogLoggerLevel(slog.LevelError)
	c, err := cluster.UpWithoutNodes(b.Context())
	b.Cleanup(func() { _ = c.Down(b.Context()) })
	require.NoError(b, err)
	w := &world{B: b, cluster: c, dir: rig.Dir(b), config: rig.Must(clientcmd.BuildConfigFromFlags("", c.Kubeconfig()))(b)}
	w.config.QPS = -1
	w.client = rig.Must(kubernetes.NewForConfig(w.config))(b)
	w.pod = rig.Must(w.client.AppsV1().StatefulSets(cluster.Namespace).Get(b.Context(), "headroom-controller", meta.GetOptions{}))(b).Spec.Template.Spec

	// The lab's mounts are private, so only this benchmark's processes see the token.
	const account = "/var/run/secrets/kubernetes.io/serviceaccount"
	require.NoError(b, lab.MountAt("/var/run", "tmpfs", "tmpfs", ""))
	require.NoError(b, os.MkdirAll(account, 0o700))
	token := w.token("headroom-controller", authentication.TokenRequestSpec{})
	for name, text := range map[string]string{"token": token, "ca.crt": string(w.config.CAData), "namespace": cluster.Namespace} {
		require.NoError(b, os.WriteFile(filepath.Join(account, name), []byte(text), 0o600))
	}
	free := rig.Must(new(net.ListenConfig).Listen(b.Context(), "tcp", "127.0.0.1:0"))(b)
	w.link = free.Addr().String()
	require.NoError(b, free.Close())
	w.csi = w.dial("csi.sock")
	return w
}

func (w *world) dial(socket string) csi.ControllerClient {
	again := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 20 * time.Millisecond, MaxDelay: 20 * time.Millisecond}, MinConnectTimeout: time.Minute}
	conn := rig.Must(grpc.NewClient("unix://"+filepath.Join(w.dir, socket), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(again)))(w)
	w.Cleanup(func() { _ = conn.Close() })
	return csi.NewControllerClient(conn)
}

func (w *world) token(account string, spec authentication.TokenRequestSpec) string {
	request := &authentication.TokenRequest{Spec: spec}
	return rig.Must(w.client.CoreV1().ServiceAccounts(cluster.Namespace).CreateToken(w.Context(), account, request, meta.CreateOptions{}))(w).Status.Token
}

type process struct {
	*exec.Cmd
	w *world
}

// run starts one of the pod's containers, with the chart's arguments and then the given ones.
func (w *world) run(container, program string, args ...string) process {
	i := slices.IndexFunc(w.pod.Containers, func(c core.Container) bool { return c.Name == container })
	server := rig.Must(url.Parse(w.config.Host))(w)
	p := process{exec.CommandContext(w.Context(), program, slices.Concat(w.pod.Containers[i].Args, args)...), w}
	p.Env = []string{"KUBERNETES_SERVICE_HOST=" + server.Hostname(), "KUBERNETES_SERVICE_PORT=" + server.Port(), "NAMESPACE=" + cluster.Namespace}
	for _, variable := range w.pod.Containers[i].Env {
		if variable.Value != "" {
			p.Env = append(p.Env, variable.Name+"="+variable.Value)
		}
	}
	log := filepath.Join(w.dir, container+".log")
	p.Stderr = rig.Must(os.Create(log))(w)
	require.NoError(w, p.Start())
	w.Cleanup(func() {
		if p.kill(); w.Failed() {
			w.Log(rig.Run(w, "tail", "-n", "8", log))
		}
	})
	return p
}

func (p process) kill() { _, _ = p.Process.Kill(), p.Wait() }

var peakResident = regexp.MustCompile(`VmHWM:\s+(\d+) kB`)

func (p process) peakMemory() string {
	status := rig.Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid)))(p.w)
	return fmt.Sprint(rig.Must(strconv.Atoi(string(peakResident.FindSubmatch(status)[1])))(p.w)>>10, " MiB")
}

func (w *world) runController() process {
	return w.run("headroom", lab.Driver.Path(), "--endpoint=unix://"+w.dir+"/csi.sock", "--link-address="+w.link, "--http-address=127.0.0.1:0")
}

func (w *world) runSidecar(name string, args ...string) process {
	return w.run(name, filepath.Join(w.cluster.Sidecars, "csi-"+name), append(args, "--csi-address="+w.dir+"/csi.sock")...)
}

// each runs work for 0 to count-1, several at once.
func (w *world) each(count int, work func(i int) error) {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range count {
		group.Go(func() error { return work(i) })
	}
	require.NoError(w, group.Wait())
}

func nodeName(i int) string { return fmt.Sprint("node-", i%nodeCount) }

// addNode runs a node's own code over a pool in memory, with a token that is bound to a pod on that node.
func (w *world) addNode(name string, pin *router.Pin) {
	ctx, object := w.Context(), meta.ObjectMeta{Name: name, Labels: driver.TopologyOf(name).GetSegments()}
	rig.Must(w.client.CoreV1().Nodes().Create(ctx, &core.Node{ObjectMeta: object}, meta.CreateOptions{}))(w)
	registered := storage.CSINodeSpec{Drivers: []storage.CSINodeDriver{{Name: driver.Name, NodeID: name, TopologyKeys: []string{driver.TopologyKey}}}}
	rig.Must(w.client.StorageV1().CSINodes().Create(ctx, &storage.CSINode{ObjectMeta: object, Spec: registered}, meta.CreateOptions{}))(w)
	spec := core.PodSpec{NodeName: name, ServiceAccountName: "headroom-node", Containers: []core.Container{{Name: "headroom", Image: "headroom"}}}
	rig.Must(w.client.CoreV1().Pods(cluster.Namespace).Create(ctx, &core.Pod{ObjectMeta: object, Spec: spec}, meta.CreateOptions{}))(w)
	token := w.token(spec.ServiceAccountName, authentication.TokenRequestSpec{
		Audiences: []string{router.Audience}, BoundObjectRef: &authentication.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: name},
	})

	volumes := rig.Must(volume.Start(ctx, volume.Config{
		Node: name, Pools: []pool.Spec{{Name: pool.DefaultName}}, StateDir: filepath.Join(w.dir, name), Patience: time.Minute,
		Open: func(_ context.Context, spec pool.Spec, _ *os.Root) (*pool.Pool, error) {
			return &pool.Pool{Spec: spec, Backend: backendtest.NewMemory(string(volume.KeyOf(name)))}, nil
		},
	}))(w)
	w.Cleanup(func() { require.NoError(w, volumes.Close()) })
	watcher, controller := monitor.New(volumes), &driver.Controller{Volumes: volumes, Clustered: true}
	uplink := &router.Uplink{
		Node: name, Controllers: []string{w.link}, Pin: pin, Controller: controller, Service: watcher,
		Token: func() ([]byte, error) { return []byte(token), nil },
	}
	go watcher.Run(ctx)
	go func() { _ = uplink.Run(ctx) }()
	w.nodes = append(w.nodes, controller)
}
