package kubernetes

import (
	"fmt"
	"sync"
	"testing"
	"time"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

// whenRunning returns a channel that gives the time at which a pod is first seen running.
func whenRunning(b *testing.B, s *scene.Scene, name string) <-chan time.Time {
	b.Helper()
	watch := rig.Must(scene.Client.CoreV1().Pods(s.Namespace).Watch(b.Context(), meta.ListOptions{ResourceVersion: "0", FieldSelector: "metadata.name=" + name}))(b)
	when := make(chan time.Time, 1)
	stop := sync.OnceFunc(func() { when <- time.Now(); watch.Stop() })
	go func() {
		for event := range watch.ResultChan() {
			if pod, ok := event.Object.(*core.Pod); ok && pod.Status.Phase == core.PodRunning {
				stop()
			}
		}
	}()
	return when
}

// start makes a 1Gi claim and its pod, and adds the times until the one is bound and the other runs.
func start(b *testing.B, s *scene.Scene, name, class string, bound, running *bench.Samples, changes ...scene.ClaimChange) {
	b.Helper()
	isBound := whenClaim(s, name, func(claim *core.PersistentVolumeClaim) bool { return claim.Status.Phase == core.ClaimBound })
	isRunning, begun := whenRunning(b, s, name), time.Now()
	s.NewPod(name, s.PodSpec(node, s.NewClaim(name, class, "1Gi", changes...)))
	*bound, *running = append(*bound, (<-isBound).Sub(begun)), append(*running, (<-isRunning).Sub(begun))
}

// BenchmarkNewClaim takes the classes by turns.
func BenchmarkNewClaim(b *testing.B) {
	s, names := scene.New(b), classNames()
	bound, running := make([]bench.Samples, len(names)), make([]bench.Samples, len(names))
	for round := range 7 {
		for i, class := range names {
			name := fmt.Sprint(class, "-", round)
			start(b, s, name, class, &bound[i], &running[i])
			s.Kubectl("delete", "pod", name)
		}
	}
	for i, class := range names {
		bench.Row(class, bound[i], running[i])
	}
}

// awaitSteadyCapacity outlasts one poll of the provisioner, which may have yet to publish what earlier benchmarks gave back.
func awaitSteadyCapacity(s *scene.Scene, class string) {
	var (
		last  int64
		since = time.Now()
	)
	s.Eventually("the capacity is steady", func() bool {
		if now := s.Capacity(class, node); now != last {
			last, since = now, time.Now()
		}
		return time.Since(since) > 17*time.Second
	})
}

// BenchmarkDeletedClaim times until the PersistentVolume is gone, and until the scheduler is told of the space.
func BenchmarkDeletedClaim(b *testing.B) {
	s := scene.New(b)
	for _, class := range classNames() {
		var gone, returned, unused bench.Samples
		awaitSteadyCapacity(s, class)
		for round := range 3 {
			name, free := fmt.Sprint(class, "-", round), s.Capacity(class, node)
			isFree := func() bool { return s.Capacity(class, node) > free-size.GiB/2 }
			start(b, s, name, class, &unused, &unused)
			volume := s.Volume(name).Name
			s.Kubectl("delete", "pod", name)
			s.Eventually("the space shows as taken", func() bool { return !isFree() })
			returned.Time(func() {
				gone.Time(func() {
					s.Kubectl("delete", "pvc", name, "--wait=false")
					s.Eventually("the volume is gone", func() bool {
						_, err := scene.Client.CoreV1().PersistentVolumes().Get(s.Ctx, volume, meta.GetOptions{})
						return err != nil
					})
				})
				s.Eventually("the space shows as free", isFree)
			})
		}
		bench.Row(class, gone, returned)
	}
}

// BenchmarkSnapshot takes and restores snapshots of a running pod's claim that holds 100 MiB.
func BenchmarkSnapshot(b *testing.B) {
	s := scene.New(b)
	for _, class := range classNames() {
		snapshotClass := s.Kubectl("get", "volumesnapshotclass", fmt.Sprintf("--output=jsonpath={.items[?(@.driver==%q)].metadata.name}", provisionerOf(s, class)))
		if snapshotClass == "" {
			bench.Row(class, "its driver has no VolumeSnapshotClass")
			continue
		}
		s.Run(class, node, s.NewClaim(class, class, "1Gi"))
		s.Kubectl("exec", class, "--", "sh", "-ec", fmt.Sprintf("yes | head -c %d >/volumes/%s/bulk; sync", 100*size.MiB, class))
		var ready, bound, running bench.Samples
		for round := range 5 {
			name := fmt.Sprint(class, "-", round)
			ready.Time(func() { s.AwaitSnapshots(s.NewSnapshot(name, snapshotClass, class)) })
			start(b, s, name, class, &bound, &running, scene.FromSnapshot(name))
			s.Kubectl("delete", "pod,pvc,volumesnapshot", name)
		}
		bench.Row(class, ready, bound, running)
	}
}
