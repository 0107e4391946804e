package router

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/metadata"
	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/volume"
)

func TestCopyIsUnwantedOnlyIfItsClaimIsKnownToBeGone(t *testing.T) {
	api := fake.NewSimpleClientset(&core.PersistentVolumeClaim{ObjectMeta: meta.ObjectMeta{Namespace: "shop", Name: "data", UID: "1234"}})
	unwanted := func(name, claim string) bool {
		ctx, marked := markIfUnwanted(t.Context(), api.CoreV1(), volume.Request{Name: name, Claim: claim, Source: &volume.ID{}})
		marks, _ := metadata.FromOutgoingContext(ctx)
		require.Equal(t, marked, len(marks.Get(driver.UnwantedKey)) > 0)
		return marked
	}
	require.False(t, unwanted("pvc-1234", "shop/data"))
	require.False(t, unwanted("by-hand", ""))
	require.True(t, unwanted("pvc-5678", "shop/data"), "the claim was made again")
	require.True(t, unwanted("pvc-5678", "shop/gone"))

	api.PrependReactor("get", "*", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("timeout") })
	require.False(t, unwanted("pvc-5678", "shop/gone"))
}
