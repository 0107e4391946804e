// Package scene gives a test a namespace in the test cluster, with claims and writing pods.
package scene

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

// Patience is how long a test waits for the cluster.
const Patience = 3 * time.Minute

// The cluster of this test run, and an administrator's client.
var (
	Cluster *cluster.Cluster
	Client  *kubernetes.Clientset
)

// Main is a package's TestMain. It uses the cluster that `source .lab/env` names, or else one of its own.
func Main(m *testing.M) {
	code, err := run(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, "cluster:", err)
		code = 1
	}
	os.Exit(code)
}

func run(m *testing.M) (code int, err error) {
	ctx, stop := lab.Interruptible()
	defer stop()
	if dir := os.Getenv(cluster.DirVariable); dir != "" {
		Cluster, err = cluster.Attach(dir)
	} else {
		Cluster, err = cluster.Up(ctx, cluster.WithThisProcess)
		defer func() { _ = Cluster.Down(ctx) }()
	}
	if err == nil {
		err = connect()
	}
	if err != nil {
		saveLogs(ctx, "start")
		return 1, err
	}
	result := make(chan int, 1)
	go func() { result <- m.Run() }()
	select {
	case code = <-result:
		return code, nil
	case <-ctx.Done():
		return 1, ctx.Err()
	}
}

func connect() error {
	config, err := clientcmd.BuildConfigFromFlags("", Cluster.Kubeconfig())
	if err == nil {
		config.QPS = -1
		Client, err = kubernetes.NewForConfig(config)
	}
	return err
}

func saveLogs(ctx context.Context, name string) {
	if Cluster.Tools == "" || ctx.Err() != nil {
		return
	}
	dir := filepath.Join(Cluster.Source, ".lab", "logs", strings.ReplaceAll(name, "/", "-"))
	fmt.Println("cluster: saved logs and events in", dir, "with errors:", Cluster.SaveLogs(ctx, dir))
}

// Scene is one test's namespace. Its methods fail the test on an error.
type Scene struct {
	Namespace string
	Ctx       context.Context //nolint:containedctx // It also serves the cleanups, which outlive the test's own.
	t         testing.TB
}

// New makes a namespace. When the test ends, it and its volumes must go.
func New(t testing.TB) *Scene {
	t.Helper()
	s := &Scene{t: t, Namespace: "test-" + strings.ToLower(rand.Text()[:6]), Ctx: context.Background()}
	s.Kubectl("create", "namespace", s.Namespace)
	t.Cleanup(func() {
		if t.Failed() {
			saveLogs(s.Ctx, t.Name())
		}
		s.Kubectl("delete", "statefulset,pod,pvc", "--all", "--wait=false")
		s.Eventually("the test's volumes are deleted", func() bool {
			volumes := rig.Must(Client.CoreV1().PersistentVolumes().List(s.Ctx, meta.ListOptions{}))(t)
			return !slices.ContainsFunc(volumes.Items, func(v core.PersistentVolume) bool {
				return v.Spec.ClaimRef != nil && v.Spec.ClaimRef.Namespace == s.Namespace
			})
		})
		s.Kubectl("delete", "namespace", s.Namespace, "--wait=false")
	})
	s.Eventually("the namespace has its service account", func() bool {
		_, err := Client.CoreV1().ServiceAccounts(s.Namespace).Get(s.Ctx, "default", meta.GetOptions{})
		return err == nil
	})
	return s
}

// Eventually waits until a condition holds.
func (s *Scene) Eventually(what string, holds func() bool) {
	s.t.Helper()
	for start := time.Now(); !holds(); time.Sleep(min(20*time.Millisecond+time.Since(start)/20, time.Second)) {
		require.Less(s.t, time.Since(start), Patience, "waiting until %s", what)
	}
}

// Try runs kubectl in the scene's namespace, unless the arguments name another.
func (s *Scene) Try(args ...string) (string, error) {
	return Cluster.Run(s.Ctx, append([]string{"kubectl", "--namespace", s.Namespace}, args...)...)
}

// Kubectl is Try for a command that must succeed.
func (s *Scene) Kubectl(args ...string) string {
	s.t.Helper()
	return strings.TrimSpace(rig.Must(s.Try(args...))(s.t))
}

// Driver runs kubectl in the driver's namespace.
func (s *Scene) Driver(args ...string) string {
	s.t.Helper()
	return s.Kubectl(append([]string{"--namespace", cluster.Namespace}, args...)...)
}

// OnNode runs a program on a node.
func (s *Scene) OnNode(node string, args ...string) string {
	s.t.Helper()
	return strings.TrimSpace(rig.Must(Cluster.OnNode(s.Ctx, node, args...))(s.t))
}

// NodePod returns the name of the driver's pod on a node.
func (s *Scene) NodePod(node string) string {
	s.t.Helper()
	return s.Driver("get", "pod", "--selector=app.kubernetes.io/component=node", "--field-selector=spec.nodeName="+node, "--output=jsonpath={.items[0].metadata.name}")
}

// Upgrade upgrades the chart with further flags, until the test ends.
func (s *Scene) Upgrade(flags ...string) {
	s.t.Helper()
	s.t.Cleanup(func() { require.NoError(s.t, Cluster.Install(s.Ctx)) })
	require.NoError(s.t, Cluster.Install(s.Ctx, flags...))
}

// Events returns an object's events, each as "Reason: message".
func (s *Scene) Events(name string) (events []string) {
	s.t.Helper()
	for _, event := range rig.Must(Client.CoreV1().Events(s.Namespace).List(s.Ctx, meta.ListOptions{FieldSelector: "involvedObject.name=" + name}))(s.t).Items {
		events = append(events, event.Reason+": "+event.Message)
	}
	return events
}

// AwaitEvent waits until an object has an event that holds every phrase.
func (s *Scene) AwaitEvent(name string, phrases ...string) {
	s.t.Helper()
	s.Eventually(fmt.Sprintf("%s has an event with %q", name, phrases), func() bool {
		return slices.ContainsFunc(s.Events(name), func(event string) bool {
			return !slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(event, phrase) })
		})
	})
}
