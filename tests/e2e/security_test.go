package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

// forward returns a local address that leads to the first controller's link port.
func forward(t *testing.T) (address string) {
	t.Helper()
	cmd := scene.Cluster.Command(t.Context(), "kubectl", "--namespace", cluster.Namespace, "port-forward", "headroom-controller-0", ":9810")
	output := rig.Must(cmd.StdoutPipe())(t)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	_, err := fmt.Fscanf(bufio.NewReader(output), "Forwarding from %s", &address)
	require.NoError(t, err)
	return address
}

func TestWhoMayConnect(t *testing.T) {
	s := scene.New(t)
	token := func(account, audience, pod string) string {
		args := []string{"create", "token", account, "--audience", audience}
		if pod != "" {
			args = append(args, "--bound-object-kind=Pod", "--bound-object-name="+pod)
		}
		return s.Driver(args...)
	}
	connect := func(node, token string) error {
		uplink := router.Uplink{
			Node: node, Token: func() ([]byte, error) { return []byte(token), nil },
			Pin: router.PinFromConfigMap(scene.Client.CoreV1().ConfigMaps(cluster.Namespace)),
		}
		conn, err := uplink.Connect(t.Context(), forward(t))
		if err != nil {
			return err
		}
		return conn.Close()
	}
	pod := s.NodePod(node1)
	good := token("headroom-node", router.Audience, pod)
	require.ErrorContains(t, connect(node1, ""), "refused: there is no token")
	require.ErrorContains(t, connect(node1, "nonsense"), "refused: the token is not valid")
	require.ErrorContains(t, connect(node1, token("headroom-node", "https://kubernetes.default.svc", pod)), "refused: the token is not valid for the audience")
	require.ErrorContains(t, connect(node1, token("headroom-controller", router.Audience, "headroom-controller-0")), "refused: the token is not of the service account")
	require.ErrorContains(t, connect(node1, token("headroom-node", router.Audience, "")), "refused: the token is not bound")
	require.ErrorContains(t, connect(node2, good), `refused: the token is not bound to a pod on node "node-2"`)
	require.NoError(t, connect(node1, good))
}

func TestNodeRefusesAnotherCertificateUntilTheKeyIsRotated(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", s.Class("headroom", "immediate", scene.Immediate), "64Mi")
	node := s.NodeOf(claim)
	other, _, err := router.NewKey()
	require.NoError(t, err)
	patch := rig.Must(json.Marshal(core.ConfigMap{Data: map[string]string{core.TLSCertKey: string(other)}}))(t)
	s.Driver("patch", "configmap", router.CertificateConfigMap, "--patch", string(patch))
	s.Driver("delete", "pod", s.NodePod(node))
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	s.Eventually("the node says why", func() bool {
		return strings.Contains(s.Driver("logs", s.NodePod(node)), "its certificate is not the one in the ConfigMap")
	})
	s.Request("128Mi", claim)
	s.AwaitEvent(claim, "is not connected")

	key := func() string { return s.Driver("get", "secret", router.KeySecret, "--output=jsonpath={.data}") }
	before := key()
	runDocumented(t, s, "docs/security.md", "delete secret")
	s.AwaitCapacity("128Mi", claim)
	require.NoError(t, scene.Cluster.AwaitDriver(s.Ctx))
	require.NotEqual(t, before, key())
}

func TestLeastPrivilege(t *testing.T) {
	s := scene.New(t)
	rules := func(account string) []string {
		return strings.Split(s.Driver("auth", "can-i", "--list", "--no-headers", "--as=system:serviceaccount:"+cluster.Namespace+":"+account), "\n")
	}
	var granted []string
	everyones := strings.Join(strings.Fields(strings.Join(rules("default"), "\n")), " ")
	for _, rule := range rules("headroom-node") {
		if rule = strings.Join(strings.Fields(rule), " "); !strings.Contains(everyones, rule) {
			granted = append(granted, rule)
		}
	}
	require.Equal(t, []string{"configmaps [] [headroom-controller-certificate] [get]"}, granted)

	// The controller must pass the strictest Pod Security level, and the node pods only fail it.
	cmd := scene.Cluster.Command(s.Ctx, "kubectl", "label", "--dry-run=server", "--overwrite", "namespace", cluster.Namespace, "pod-security.kubernetes.io/enforce=restricted")
	warnings := string(rig.Must(cmd.CombinedOutput())(t))
	require.Contains(t, warnings, "headroom-node")
	require.NotContains(t, warnings, "headroom-controller")
	for _, container := range []string{"headroom", "provisioner", "resizer", "snapshotter"} {
		require.NotContains(t, s.Driver("logs", "--selector=app.kubernetes.io/component=controller", "--tail=-1", "--container", container), "is forbidden: User")
	}
}
