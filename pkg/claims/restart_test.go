package claims

import (
	"context"
	"io"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// fakeStream is one life of node "a".
type fakeStream struct {
	reportStream
	orders  chan *router.Orders
	reports chan *router.Report
}

func (f fakeStream) Send(orders *router.Orders) error {
	f.orders <- orders
	return nil
}

func (f fakeStream) Recv() (*router.Report, error) {
	if report, open := <-f.reports; open {
		return report, nil
	}
	return nil, io.EOF
}

// live connects the node, sends reports and disconnects. It returns the node's first orders.
func (s stage) live(reports ...*router.Report) *router.Orders {
	stream := fakeStream{orders: make(chan *router.Orders, 10), reports: make(chan *router.Report)}
	go func() {
		_ = s.exchange(s.Context(), "a", func(context.Context) (reportStream, error) { return stream, nil })
	}()
	first := <-stream.orders
	for _, report := range reports {
		stream.reports <- report
		synctest.Wait()
	}
	close(stream.reports)
	synctest.Wait()
	return first
}

func TestANeedEndsWithItsNodesConnection(t *testing.T) {
	play(t, func(s stage) {
		setLimit := func(limit string) {
			s.update(func(claim *core.PersistentVolumeClaim) { claim.Annotations[autogrow.LimitAnnotation] = limit })
		}
		setLimit("1Gi")
		s.live(&router.Report{ID: id.String(), Need: &router.Need{Size: gib, Want: 2 * gib, Most: size.Max}})
		setLimit("10Gi")
		require.Equal(s, gib, autogrow.Request(s.claim()))
	})
}

func TestARestartedNodeIsAskedAboutOldFindings(t *testing.T) {
	play(t, func(s stage) {
		bad := &router.Health{Findings: []volume.Finding{{Reason: volume.PoolUnavailable}}}
		require.Empty(s, s.live(&router.Report{ID: id.String(), Health: bad}, &router.Report{Health: bad}).Unwell)
		asked := s.live(&router.Report{ID: id.String(), Health: &router.Health{}}, &router.Report{Health: &router.Health{}}).Unwell
		require.ElementsMatch(s, []string{"", id.String()}, asked)
		require.Empty(s, s.live().Unwell)
	})
}

func TestNodesAreExpectedWhileTheyHaveTheDriverOrClaims(t *testing.T) {
	play(t, func(s stage) {
		nodes := s.api.StorageV1().CSINodes()
		for name, drivers := range map[string][]storage.CSINodeDriver{"a": nil, "new": {{Name: driver.Name}}, "other": nil} {
			_, err := nodes.Create(s.Context(), &storage.CSINode{ObjectMeta: meta.ObjectMeta{Name: name}, Spec: storage.CSINodeSpec{Drivers: drivers}}, meta.CreateOptions{})
			require.NoError(s, err)
		}
		synctest.Wait()
		require.ElementsMatch(s, []string{"a", "new"}, s.expectedNodes())
		require.NoError(s, nodes.Delete(s.Context(), "a", meta.DeleteOptions{}))
		synctest.Wait()
		require.Equal(s, []string{"new"}, s.expectedNodes())
	})
}
