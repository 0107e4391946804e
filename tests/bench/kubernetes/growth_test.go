// Package kubernetes times what a user of the cluster waits for.
package kubernetes

import (
	"flag"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/tests/bench"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/scene"
)

var classes = flag.String("classes", "headroom,headroom-lvm,headroom-thin", "the storage classes to time, of any driver")

func TestMain(m *testing.M) { scene.Main(m) }

// whenStatusHas returns a channel that gives the time at which a claim's status first has a size.
func whenStatusHas(s *scene.Scene, claim, size string) <-chan time.Time {
	when := make(chan time.Time, 1)
	var once sync.Once
	s.WatchClaims(func(seen *core.PersistentVolumeClaim) {
		if seen.Name == claim && seen.Status.Capacity.Storage().String() == size {
			once.Do(func() { when <- time.Now() })
		}
	})
	return when
}

// BenchmarkRaisedClaim takes the classes by turns, all on one node.
func BenchmarkRaisedClaim(b *testing.B) {
	const rounds = 15
	s, names := scene.New(b), strings.Split(*classes, ",")
	var pods []*scene.Pod
	for _, class := range names {
		pods = append(pods, s.Run(class, cluster.Nodes[1], s.NewClaim(class, class, "1Gi")))
	}
	seen, status := make([]bench.Samples, len(names)), make([]bench.Samples, len(names))
	for round := range rounds {
		for i, class := range names {
			size := fmt.Sprint(1224+200*round, "Mi")
			before, shown, start := pods[i].State(class).Size, whenStatusHas(s, class, size), time.Now()
			seen[i].Time(func() {
				s.Request(size, class)
				pods[i].AwaitAbove(class, before+180<<20)
			})
			status[i] = append(status[i], (<-shown).Sub(start))
			time.Sleep(500 * time.Millisecond)
		}
	}
	for i, class := range names {
		fmt.Printf("| %s | %s | %s |\n", class, seen[i], status[i])
	}
}

// BenchmarkAutoGrow times from the write that crosses the threshold until the pod sees more space.
func BenchmarkAutoGrow(b *testing.B) {
	const rounds = 11
	s := scene.New(b)
	for _, class := range strings.Split(*classes, ",") {
		// So much must be free that only the threshold, and never the pace, starts a growth.
		s.NewClaim(class, class, "1Gi", scene.Annotated(autogrow.LimitAnnotation, "10Gi"),
			scene.Annotated(autogrow.AtAnnotation, "900Mi"), scene.Annotated(autogrow.ByAnnotation, "16Mi"))
		pod := s.Run(class, cluster.Nodes[1], class)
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
		fmt.Printf("| %s, automatically | %s |\n", class, reaction)
	}
}
