package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"

	"github.com/headroom-csi/headroom/pkg/router"
)

const adminTimeout = 20 * time.Second

// nodeStatuses asks a controller, through a port-forward, about the nodes' storage.
func (s *session) nodeStatuses(ctx context.Context) ([]router.NodeStatus, error) {
	pods, err := s.client.CoreV1().Pods(s.driverNamespace).List(ctx, meta.ListOptions{
		LabelSelector: "app.kubernetes.io/name=headroom,app.kubernetes.io/component=controller", FieldSelector: "status.phase=Running",
	})
	if err != nil {
		return nil, err
	}
	// A replica on a dead node still counts as running, so ask all and take the first answer.
	ctx, cancel := context.WithTimeout(ctx, adminTimeout)
	defer cancel()
	type answer struct {
		statuses []router.NodeStatus
		err      error
	}
	answers := make(chan answer, len(pods.Items))
	for _, pod := range pods.Items {
		go func() {
			statuses, err := s.askController(ctx, pod.Name)
			answers <- answer{statuses, err}
		}()
	}
	err = fmt.Errorf("no controller runs in the namespace %q: set --driver-namespace if it is elsewhere", s.driverNamespace)
	for range pods.Items {
		select {
		case <-ctx.Done():
			return nil, errors.New("no controller answered in time")
		case one := <-answers:
			if err = one.err; err == nil {
				return one.statuses, nil
			}
		}
	}
	return nil, err
}

func (s *session) askController(ctx context.Context, pod string) (statuses []router.NodeStatus, err error) {
	transport, upgrader, err := spdy.RoundTripperFor(s.config)
	if err != nil {
		return nil, err
	}
	address := s.client.CoreV1().RESTClient().Post().Namespace(s.driverNamespace).Resource("pods").Name(pod).SubResource("portforward").URL()
	ready, failed := make(chan struct{}), make(chan error, 1)
	forwarder, err := portforward.NewOnAddresses(spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, address),
		[]string{"127.0.0.1"}, []string{fmt.Sprint(":", router.AdminPort)}, ctx.Done(), ready, io.Discard, io.Discard)
	if err != nil {
		return nil, err
	}
	go func() { failed <- forwarder.ForwardPorts() }()
	select {
	case err := <-failed:
		return nil, errors.Join(err, ctx.Err())
	case <-ready:
	}
	ports, err := forwarder.GetPorts()
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprint("http://127.0.0.1:", ports[0].Local, router.AdminPath), nil)
	if err != nil {
		return nil, err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	err = json.NewDecoder(response.Body).Decode(&statuses)
	return statuses, errors.Join(err, response.Body.Close())
}
