package scale

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/rig"
)

// forwardPort stands in for the kubelet, and leads to the controller's admin API.
func forwardPort(w http.ResponseWriter, r *http.Request) {
	if _, err := httpstream.Handshake(r, w, []string{portforward.PortForwardProtocolV1Name}); err != nil {
		return
	}
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
		go func() {
			defer func() { _ = stream.Close() }()
			if <-replied; stream.Headers().Get(core.StreamType) != core.StreamTypeData {
				return
			}
			if admin, err := new(net.Dialer).DialContext(r.Context(), "tcp", fmt.Sprint("127.0.0.1:", router.AdminPort)); err == nil {
				go func() { _, _ = io.Copy(admin, stream) }()
				_, _ = io.Copy(stream, admin)
				_ = admin.Close()
			}
		}()
		return nil
	})
	if conn != nil {
		<-conn.CloseChan()
	}
}

func (w *world) timePlugin() {
	pods, labels := w.client.CoreV1().Pods(cluster.Namespace), map[string]string{"app.kubernetes.io/name": "headroom", "app.kubernetes.io/component": "controller"}
	pod := rig.Must(pods.Create(w.Context(), &core.Pod{ObjectMeta: meta.ObjectMeta{Name: "headroom-controller-0", Labels: labels}, Spec: w.pod}, meta.CreateOptions{}))(w)
	pod.Status.Phase = core.PodRunning
	rig.Must(pods.UpdateStatus(w.Context(), pod, meta.UpdateOptions{}))(w)

	api, mux := httputil.NewSingleHostReverseProxy(rig.Must(url.Parse(w.config.Host))(w)), http.NewServeMux()
	api.Transport = rig.Must(rest.TransportFor(w.config))(w)
	mux.Handle("/", api)
	mux.HandleFunc("/api/v1/namespaces/{namespace}/pods/{pod}/portforward", forwardPort)
	server := httptest.NewServer(mux)
	defer server.Close()
	rig.Must(w.cluster.Run(w.Context(), "kubectl", "config", "set-cluster", "forwarding", "--server", server.URL))(w)
	rig.Must(w.cluster.Run(w.Context(), "kubectl", "config", "set-context", "forwarding", "--cluster", "forwarding"))(w)
	for _, command := range []string{"status", "doctor"} {
		var times bench.Samples
		for range 5 {
			times.Time(func() {
				output := rig.Must(w.cluster.Run(w.Context(), w.cluster.Plugin(), command, "--context", "forwarding", "--all-namespaces", "--output=json"))(w)
				require.False(w, strings.Contains(output, "unchecked"), "%s", output[max(0, len(output)-500):])
				if command == "status" {
					require.Equal(w, volumeCount, strings.Count(output, `"content": "block"`))
				}
			})
		}
		bench.Row("`kubectl headroom "+command+" -A`", times)
	}
}
