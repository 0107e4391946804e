package scene

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"

	"github.com/stretchr/testify/require"
	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

// Pod is a running pod that writes records to each of its volumes, which are named as their claims.
type Pod struct {
	Name, Node string
	UID        types.UID
	Volumes    []string
	s          *Scene
}

// PodSpec describes a writing pod. An empty node leaves the choice to the scheduler.
func (s *Scene) PodSpec(node string, claims ...string) core.PodSpec {
	s.t.Helper()
	spec := core.PodSpec{TerminationGracePeriodSeconds: new(int64(1)), AutomountServiceAccountToken: new(false)}
	if node != "" {
		spec.NodeSelector = map[string]string{core.LabelHostname: node}
	}
	writer := core.Container{Name: "writer", Image: cluster.WorkloadImage, Command: []string{"/workload"}}
	for _, name := range claims {
		spec.Volumes = append(spec.Volumes, core.Volume{Name: name, VolumeSource: core.VolumeSource{
			PersistentVolumeClaim: &core.PersistentVolumeClaimVolumeSource{ClaimName: name},
		}})
		if *s.Claim(name).Spec.VolumeMode == core.PersistentVolumeBlock {
			writer.VolumeDevices = append(writer.VolumeDevices, core.VolumeDevice{Name: name, DevicePath: "/volumes/" + name})
		} else {
			writer.VolumeMounts = append(writer.VolumeMounts, core.VolumeMount{Name: name, MountPath: "/volumes/" + name})
		}
	}
	spec.Containers = []core.Container{writer}
	return spec
}

// NewPod makes a pod, and does not wait for it.
func (s *Scene) NewPod(name string, spec core.PodSpec) {
	s.t.Helper()
	rig.Must(Client.CoreV1().Pods(s.Namespace).Create(s.Ctx, &core.Pod{ObjectMeta: meta.ObjectMeta{Name: name}, Spec: spec}, meta.CreateOptions{}))(s.t)
}

// Run makes a writing pod and waits until it writes.
func (s *Scene) Run(name, node string, claims ...string) *Pod {
	s.t.Helper()
	s.NewPod(name, s.PodSpec(node, claims...))
	return s.Await(name, claims...)
}

// Await waits until a pod writes to its volumes.
func (s *Scene) Await(name string, volumes ...string) *Pod {
	s.t.Helper()
	p := &Pod{Name: name, Volumes: volumes, s: s}
	for _, volume := range volumes {
		s.Eventually(name+" writes to "+volume, func() bool {
			state, err := p.Try(volume, "state", nil)
			return err == nil && state.Acknowledged > state.Found
		})
	}
	pod := p.read()
	p.UID, p.Node = pod.UID, pod.Spec.NodeName
	return p
}

// StatefulSet makes one whose replicas write to the volume "data", and waits for them.
func (s *Scene) StatefulSet(name string, replicas int32, template *core.PersistentVolumeClaim) (pods []*Pod, claims []string) {
	s.t.Helper()
	labels, spec := map[string]string{"app": name}, s.PodSpec("")
	spec.Containers[0].VolumeMounts = []core.VolumeMount{{Name: "data", MountPath: "/volumes/data"}}
	rig.Must(Client.AppsV1().StatefulSets(s.Namespace).Create(s.Ctx, &apps.StatefulSet{ObjectMeta: meta.ObjectMeta{Name: name}, Spec: apps.StatefulSetSpec{
		Replicas: &replicas, PodManagementPolicy: apps.ParallelPodManagement, Selector: &meta.LabelSelector{MatchLabels: labels},
		Template:             core.PodTemplateSpec{ObjectMeta: meta.ObjectMeta{Labels: labels}, Spec: spec},
		VolumeClaimTemplates: []core.PersistentVolumeClaim{*template},
	}}, meta.CreateOptions{}))(s.t)
	for i := range replicas {
		pods, claims = append(pods, s.Await(fmt.Sprint(name, "-", i), "data")), append(claims, fmt.Sprint("data-", name, "-", i))
	}
	return pods, claims
}

func (p *Pod) read() *core.Pod {
	p.s.t.Helper()
	return rig.Must(Client.CoreV1().Pods(p.s.Namespace).Get(p.s.Ctx, p.Name, meta.GetOptions{}))(p.s.t)
}

// Try asks the workload to do something with a volume.
func (p *Pod) Try(volume, action string, numbers map[string]int64) (state records.State, err error) {
	parameters := map[string]string{}
	for name, number := range numbers {
		parameters[name] = strconv.FormatInt(number, 10)
	}
	ctx, cancel := context.WithTimeout(p.s.Ctx, Patience)
	defer cancel()
	body, err := Client.CoreV1().Pods(p.s.Namespace).ProxyGet("http", p.Name, "8080", volume+"/"+action, parameters).DoRaw(ctx)
	if err != nil {
		return state, fmt.Errorf("%w: %s", err, body)
	}
	return state, json.Unmarshal(body, &state)
}

// State returns a volume's state, and requires that every acknowledged record is right.
func (p *Pod) State(volume string) records.State {
	p.s.t.Helper()
	state := rig.Must(p.Try(volume, "state", nil))(p.s.t)
	require.GreaterOrEqual(p.s.t, state.Readable, state.Acknowledged, "records of %s", volume)
	return state
}

// AwaitAbove waits, inside the pod, until it sees more than that many bytes.
func (p *Pod) AwaitAbove(volume string, bytes int64) int64 {
	p.s.t.Helper()
	return rig.Must(p.Try(volume, "await", map[string]int64{"above": bytes}))(p.s.t).Size
}

// Fill writes files of that many bytes each, as fast as the pod can.
func (p *Pod) Fill(volume string, files, bytes int64) error {
	_, err := p.Try(volume, "fill", map[string]int64{"files": files, "bytes": bytes})
	return err
}

// RequireSees checks that the pod sees that size on every volume, less a filesystem's own needs.
func (p *Pod) RequireSees(size string) {
	p.s.t.Helper()
	want := resource.MustParse(size)
	for _, volume := range p.Volumes {
		seen := p.State(volume).Size
		require.Greater(p.s.t, seen, want.Value()-want.Value()/50-68<<20, volume)
		require.Less(p.s.t, seen, want.Value()+4<<20, volume)
	}
}

// RequireUndisturbed checks that this is still the same process, and that it goes on writing.
func (p *Pod) RequireUndisturbed() {
	p.s.t.Helper()
	for _, volume := range p.Volumes {
		before := p.State(volume).Acknowledged
		p.s.Eventually(p.Name+" writes on", func() bool { return p.State(volume).Acknowledged > before })
	}
	pod := p.read()
	require.Equal(p.s.t, p.UID, pod.UID)
	for _, container := range pod.Status.ContainerStatuses {
		require.Zero(p.s.t, container.RestartCount)
	}
}

// Written maps each volume to its acknowledged records.
type Written map[string]int64

// Written returns what has been acknowledged so far.
func (p *Pod) Written() Written {
	p.s.t.Helper()
	written := Written{}
	for _, volume := range p.Volumes {
		written[volume] = p.State(volume).Acknowledged
	}
	return written
}

// Delete ends the pod, and returns what it had written.
func (p *Pod) Delete() Written {
	p.s.t.Helper()
	written := p.Written()
	p.s.Kubectl("delete", "pod", p.Name)
	return written
}

// RequireFound checks that the pod found, at its start, what an earlier one wrote.
func (p *Pod) RequireFound(written Written) {
	p.s.t.Helper()
	for _, volume := range p.Volumes {
		require.Positive(p.s.t, written[volume])
		require.GreaterOrEqual(p.s.t, p.State(volume).Found, written[volume], volume)
	}
}
