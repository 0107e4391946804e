// Package kubernetes times what a user of the cluster waits for.
package kubernetes

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/scene"
)

var (
	classes = flag.String("classes", "headroom,headroom-lvm,headroom-thin", "the storage classes to time, of any driver")
	chart   = flag.String("chart", "bin/speed.svg", "where in the checkout to draw the chart")
	// node has the larger volume group.
	node = cluster.Nodes[1]
)

func TestMain(m *testing.M) { scene.Main(m) }

func classNames() []string { return strings.Split(*classes, ",") }

func provisionerOf(s *scene.Scene, class string) string {
	return s.Kubectl("get", "storageclass", class, "--output=jsonpath={.provisioner}")
}

// whenClaim returns a channel that gives the time at which a claim is first seen in some state.
func whenClaim(s *scene.Scene, claim string, holds func(*core.PersistentVolumeClaim) bool) <-chan time.Time {
	when := make(chan time.Time, 1)
	var once sync.Once
	s.WatchClaims(func(seen *core.PersistentVolumeClaim) {
		if seen.Name == claim && holds(seen) {
			once.Do(func() { when <- time.Now() })
		}
	})
	return when
}

func has(size string) func(*core.PersistentVolumeClaim) bool {
	return func(claim *core.PersistentVolumeClaim) bool {
		return claim.Status.Capacity.Storage().Cmp(resource.MustParse(size)) >= 0
	}
}

// BenchmarkRaisedClaim takes the classes by turns, all on one node.
func BenchmarkRaisedClaim(b *testing.B) {
	const rounds = 15
	s, names := scene.New(b), classNames()
	var pods []*scene.Pod
	for _, class := range names {
		pods = append(pods, s.Run(class, node, s.NewClaim(class, class, "1Gi")))
	}
	seen, status := make([]bench.Samples, len(names)), make([]bench.Samples, len(names))
	for round := range rounds {
		for i, class := range names {
			size := fmt.Sprint(1224+200*round, "Mi")
			before, shown, start := pods[i].State(class).Size, whenClaim(s, class, has(size)), time.Now()
			seen[i].Time(func() {
				s.Request(size, class)
				pods[i].AwaitAbove(class, before+180<<20)
			})
			status[i] = append(status[i], (<-shown).Sub(start))
			time.Sleep(500 * time.Millisecond)
		}
	}
	for i, class := range names {
		bench.Row(class, seen[i], status[i])
	}
	path := filepath.Join(scene.Cluster.Source, *chart)
	require.NoError(b, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(b, os.WriteFile(path, bench.Chart("From raising a claim until the pod sees the space", names, seen), 0o644))
}

// BenchmarkRaisedWithoutPod times until the claim has its size, or says that the rest waits for a pod.
func BenchmarkRaisedWithoutPod(b *testing.B) {
	s := scene.New(b)
	for _, class := range classNames() {
		s.Run(class, node, s.NewClaim(class, class, "1Gi")).Delete()
		var (
			times bench.Samples
			left  string
		)
		for round := range 9 {
			size := fmt.Sprint(1224+200*round, "Mi")
			settled := whenClaim(s, class, func(claim *core.PersistentVolumeClaim) bool {
				pending := claim.Status.AllocatedResourceStatuses[core.ResourceStorage] == core.PersistentVolumeClaimNodeResizePending
				return has(size)(claim) || pending && claim.Status.AllocatedResources.Storage().Equal(resource.MustParse(size))
			})
			times.Time(func() { s.Request(size, class); <-settled })
			if time.Sleep(500 * time.Millisecond); !has(size)(s.Claim(class)) {
				left = ", and the filesystem waits for a pod"
				break
			}
		}
		bench.Row(class, times.String()+left)
	}
}

// BenchmarkThirtyClaims raises 30 claims of three pods at once, and times until the pods see every one. It takes the classes by turns.
func BenchmarkThirtyClaims(b *testing.B) {
	s, names := scene.New(b), classNames()
	pods, times := make([][]*scene.Pod, len(names)), make([]bench.Samples, len(names))
	for i, class := range names {
		for pod := range 3 {
			var claims []string
			for claim := range 10 {
				claims = append(claims, s.NewClaim(fmt.Sprint(class, "-", 10*pod+claim), class, "96Mi"))
			}
			pods[i] = append(pods[i], s.Run(fmt.Sprint(class, "-", pod), node, claims...))
		}
	}
	for round := range 3 {
		for i := range names {
			raiseAll(s, pods[i], fmt.Sprint(128+32*round, "Mi"), &times[i])
		}
	}
	for i, class := range names {
		bench.Row(class, times[i])
	}
}

func raiseAll(s *scene.Scene, pods []*scene.Pod, size string, times *bench.Samples) {
	before := pods[0].State(pods[0].Volumes[0]).Size
	times.Time(func() {
		for _, pod := range pods {
			s.Request(size, pod.Volumes...)
		}
		for _, pod := range pods {
			for _, claim := range pod.Volumes {
				pod.AwaitAbove(claim, before+20<<20)
			}
		}
	})
	for _, pod := range pods {
		s.AwaitCapacity(size, pod.Volumes...)
	}
	time.Sleep(2 * time.Second)
}

// BenchmarkAutoGrow times from the write that crosses the threshold until the pod sees more space.
func BenchmarkAutoGrow(b *testing.B) {
	const rounds = 11
	s := scene.New(b)
	for _, class := range classNames() {
		if provisionerOf(s, class) != driver.Name {
			bench.Row(class, "another driver's")
			continue
		}
		// So much must be free that only the threshold, and never the pace, starts a growth.
		s.NewClaim(class, class, "1Gi", scene.Annotated(autogrow.LimitAnnotation, "10Gi"),
			scene.Annotated(autogrow.AtAnnotation, "900Mi"), scene.Annotated(autogrow.ByAnnotation, "16Mi"))
		pod := s.Run(class, node, class)
		var reaction bench.Samples
		for range rounds {
			before := pod.State(class)
			require.NoError(b, pod.Fill(class, 1, before.Available-902<<20))
			time.Sleep(time.Second)
			require.Equal(b, before.Size, pod.State(class).Size)
			reaction.Time(func() {
				require.NoError(b, pod.Fill(class, 1, 3<<20))
				pod.AwaitAbove(class, before.Size)
			})
			time.Sleep(time.Second)
		}
		bench.Row(class, reaction)
	}
}
