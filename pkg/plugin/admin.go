package plugin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"

	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/router"
)

const adminTimeout = 20 * time.Second

// askReplicas asks every controller, through a port-forward, about the nodes' storage. It fails if none answers.
func (s *session) askReplicas(ctx context.Context, state repair.State) ([]repair.Replica, error) {
	pods, err := s.client.CoreV1().Pods(s.driverNamespace).List(ctx, meta.ListOptions{
		LabelSelector: "app.kubernetes.io/name=headroom,app.kubernetes.io/component=controller", FieldSelector: "status.phase=Running",
	})
	if err != nil {
		return nil, err
	}
	if len(pods.Items) == 0 {
		return nil, fmt.Errorf("no controller runs in the namespace %q: set --driver-namespace if it is elsewhere", s.driverNamespace)
	}
	ctx, cancel := context.WithTimeout(ctx, adminTimeout)
	defer cancel()
	replicas, failures := make([]repair.Replica, len(pods.Items)), make([]error, len(pods.Items))
	var asking sync.WaitGroup
	for i, pod := range pods.Items {
		asking.Go(func() {
			// A replica on a dead node still counts as running.
			if state.Down(pod.Spec.NodeName) {
				failures[i] = fmt.Errorf("its node %q is down", pod.Spec.NodeName)
			} else {
				replicas[i], failures[i] = s.askInTime(ctx, pod.Name)
			}
			replicas[i].Pod, replicas[i].Node = pod.Name, pod.Spec.NodeName
			if failures[i] != nil {
				replicas[i].Error = failures[i].Error()
			}
		})
	}
	asking.Wait()
	if slices.Contains(failures, nil) {
		return replicas, nil
	}
	return replicas, fmt.Errorf("%s: %w", replicas[0].Pod, failures[0])
}

// askInTime ends with ctx, which the dialling of a port-forward does not.
func (s *session) askInTime(ctx context.Context, pod string) (repair.Replica, error) {
	type answer struct {
		replica repair.Replica
		err     error
	}
	answers := make(chan answer, 1)
	go func() {
		replica, err := s.ask(ctx, pod)
		answers <- answer{replica, err}
	}()
	select {
	case <-ctx.Done():
		return repair.Replica{}, errors.New("it did not answer in time")
	case one := <-answers:
		return one.replica, one.err
	}
}

func (s *session) askController(ctx context.Context, pod string) (replica repair.Replica, err error) {
	transport, upgrader, err := spdy.RoundTripperFor(s.config)
	if err != nil {
		return replica, err
	}
	address := s.client.CoreV1().RESTClient().Post().Namespace(s.driverNamespace).Resource("pods").Name(pod).SubResource("portforward").URL()
	ready, failed := make(chan struct{}), make(chan error, 1)
	forwarder, err := portforward.NewOnAddresses(spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, address),
		[]string{"127.0.0.1"}, []string{fmt.Sprint(":", router.AdminPort)}, ctx.Done(), ready, io.Discard, io.Discard)
	if err != nil {
		return replica, err
	}
	go func() { failed <- forwarder.ForwardPorts() }()
	select {
	case err := <-failed:
		return replica, forwardingError(errors.Join(err, ctx.Err()), pod)
	case <-ready:
	}
	ports, err := forwarder.GetPorts()
	if err != nil {
		return replica, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprint("http://127.0.0.1:", ports[0].Local, router.AdminPath), nil)
	if err != nil {
		return replica, err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return replica, err
	}
	// An earlier release sends no uptime. Like one that has just started, it then proves no node to be away.
	replica.Uptime, _ = time.ParseDuration(response.Header.Get(router.UptimeHeader))
	err = json.NewDecoder(response.Body).Decode(&replica.Nodes)
	return replica, errors.Join(err, response.Body.Close())
}

// forwardingError gives a refusal back its type, which the port-forward has turned into text.
func forwardingError(err error, pod string) error {
	if err != nil && strings.Contains(err.Error(), "is forbidden") {
		return apierrors.NewForbidden(core.Resource("pods/portforward"), pod, err)
	}
	return cmp.Or(err, errors.New("the port-forward ended"))
}
