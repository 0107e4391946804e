package plugin

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/repair"
	"github.com/headroom-csi/headroom/pkg/repair/repairtest"
	"github.com/headroom-csi/headroom/pkg/size"
)

// fixture is a session on fake clients. Its controllers answer from the world as it is when they are asked.
type fixture struct {
	*session
	api       *fake.Clientset
	snapshots *dynamicfake.FakeDynamicClient
	printed   *bytes.Buffer
}

func newFixture(t *testing.T, w *repairtest.World) fixture {
	t.Helper()
	var controllers core.PodList
	for _, replica := range w.Replicas {
		labels := map[string]string{"app.kubernetes.io/name": "headroom", "app.kubernetes.io/component": "controller"}
		controllers.Items = append(controllers.Items, core.Pod{
			ObjectMeta: meta.ObjectMeta{Namespace: w.DriverNamespace, Name: replica.Pod, Labels: labels}, Spec: core.PodSpec{NodeName: replica.Node},
		})
	}
	f := fixture{
		api: fake.NewSimpleClientset(&controllers, &core.PodList{Items: w.Pods}, &core.NodeList{Items: w.Nodes}, &w.Classes[0],
			&core.PersistentVolumeList{Items: w.PVs}, &core.PersistentVolumeClaimList{Items: w.Claims}),
		snapshots: dynamicfake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{contentResource: "VolumeSnapshotContentList"}),
		printed:   &bytes.Buffer{},
	}
	f.session = &session{
		client: f.api, dynamic: f.snapshots, out: f.printed, errOut: f.printed, namespace: repairtest.Namespace, driverNamespace: w.DriverNamespace, yes: true,
		ask: func(_ context.Context, pod string) (repair.Replica, error) {
			return w.Replicas[slices.IndexFunc(w.Replicas, func(r repair.Replica) bool { return r.Pod == pod })], nil
		},
	}
	for _, content := range w.Contents {
		_, err := f.createContent(t.Context(), &content)
		require.NoError(t, err)
	}
	f.snapshots.ClearActions()
	return f
}

func isChange(action clienttesting.Action) bool {
	return action.GetVerb() != "get" && action.GetVerb() != "list"
}

// changes returns each as "verb resource", and for a deletion with the UID that it requires.
func changes(actions []clienttesting.Action) (texts []string) {
	for _, action := range actions {
		text := strings.TrimSpace(action.GetVerb() + " " + action.GetResource().Resource + " " + action.GetSubresource())
		if deletion, ok := action.(clienttesting.DeleteAction); ok {
			text = strings.TrimSpace(text + " " + string(*deletion.GetDeleteOptions().Preconditions.UID))
		}
		if isChange(action) {
			texts = append(texts, text)
		}
	}
	return texts
}

// typing is a user who lets something happen before answering the prompt.
type typing struct {
	meanwhile func()
	answer    string
}

func (u typing) Read(into []byte) (int, error) {
	u.meanwhile()
	return copy(into, u.answer+"\n"), io.EOF
}

func shop() *repairtest.World {
	w := repairtest.New("a", "b")
	w.Claim("b", "data")
	return w
}

func TestRetireRetainsFirstAndDeletesByUID(t *testing.T) {
	w := shop()
	w.Pod("b", "data", core.PodRunning)
	w.Content("b", "nightly")
	w.Kill("b")
	f := newFixture(t, w)
	require.NoError(t, f.retire(t.Context(), "b", nil))
	require.Equal(t, []string{
		"patch persistentvolumes", "delete persistentvolumeclaims uid-data", "delete pods uid-data-user", "delete persistentvolumes uid-pv-data", "patch persistentvolumes",
	}, changes(f.api.Actions()))
	require.Equal(t, []string{
		"patch volumesnapshotcontents", "delete volumesnapshots uid-nightly", "delete volumesnapshotcontents uid-content-nightly", "patch volumesnapshotcontents",
	}, changes(f.snapshots.Actions()))
}

func TestWhatChangesDuringThePromptIsLeft(t *testing.T) {
	for phrase, change := range map[string]func(*repairtest.World, fixture){
		"after a second look": func(w *repairtest.World, _ fixture) { w.Replicas = shop().Replicas },
		"was not shown": func(w *repairtest.World, f fixture) {
			w.Pod("b", "data", core.PodPending)
			require.NoError(t, f.api.Tracker().Add(&w.Pods[0]))
		},
	} {
		w := shop()
		w.Kill("b")
		f := newFixture(t, w)
		f.yes, f.in = false, typing{func() { change(w, f) }, "b"}
		require.ErrorContains(t, f.retire(t.Context(), "b", nil), phrase)
		require.Empty(t, changes(f.api.Actions()))
	}
}

func TestAdoptFinishesAfterAnInterruptionAtAnyStep(t *testing.T) {
	for step := 1; ; step++ {
		w := shop()
		w.PVs[0].Labels, w.PVs[0].Spec.MountOptions = map[string]string{"tier": "gold"}, []string{"noatime"}
		w.Content("b", "nightly")
		w.MoveDisks("b", "a")
		f, made := newFixture(t, w), 0
		f.api.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
			if !isChange(action) {
				return false, nil, nil
			}
			made++
			return made == step, nil, errors.New("interrupted")
		})
		err := f.adopt(t.Context(), repair.AdoptRequest{Node: "a"})
		interrupted := made >= step
		if interrupted {
			require.ErrorContains(t, err, "interrupted")
			err = f.adopt(t.Context(), repair.AdoptRequest{Node: "a"})
		}
		require.NoError(t, err)

		after, err := f.loadAll(t.Context())
		require.NoError(t, err)
		want := w.PVs[0].Spec.DeepCopy()
		want.CSI.VolumeHandle, want.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values = w.Storage("a").Volumes[0].ID, []string{"a"}
		require.Len(t, after.PVs, 1)
		require.Equal(t, *want, after.PVs[0].Spec, "step %d", step)
		require.Equal(t, w.PVs[0].Labels, after.PVs[0].Labels)
		require.Equal(t, w.Storage("a").Snapshots[0].ID, after.Contents[0].Status.SnapshotHandle)
		if !interrupted {
			require.Greater(t, step, 6)
			return
		}
	}
}

func TestAnOrphanedSnapshotGoesThroughTheSnapshotter(t *testing.T) {
	w := shop()
	id := w.Snapshot("b", "forgotten")
	f := newFixture(t, w)
	require.ErrorIs(t, f.orphans(t.Context()), ErrFindings)
	require.Contains(t, f.printed.String(), "shop/forgotten")
	require.NoError(t, f.deleteOrphan(t.Context(), id))
	require.Equal(t, []string{"create volumesnapshotcontents", "patch volumesnapshotcontents status", "delete volumesnapshotcontents"}, changes(f.snapshots.Actions()))
}

func failWith(err error) clienttesting.ReactionFunc {
	return func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, err }
}

func TestAbsentSnapshotCRDsAreNotUnreadableOnes(t *testing.T) {
	f := newFixture(t, shop())
	f.snapshots.PrependReactor("list", "*", failWith(apierrors.NewNotFound(contentResource.GroupResource(), "")))
	require.NoError(t, f.orphans(t.Context()))
	f.snapshots.PrependReactor("list", "*", failWith(apierrors.NewServiceUnavailable("later")))
	require.ErrorContains(t, f.orphans(t.Context()), "cannot read VolumeSnapshotContents")
}

func TestNothingIsOKWithoutAController(t *testing.T) {
	w := shop()
	require.NoError(t, newFixture(t, w).doctor(t.Context(), nil))
	require.NoError(t, newFixture(t, w).status(t.Context(), nil))
	w.Replicas = nil
	f := newFixture(t, w)
	require.ErrorIs(t, f.doctor(t.Context(), nil), ErrFindings)
	require.ErrorIs(t, f.status(t.Context(), nil), ErrFindings)
	require.Regexp(t, `(?m)^data .* unknown$`, f.printed.String())
	require.NotContains(t, f.printed.String(), "nothing wrong")
}

func TestANamespaceUserGetsOneLine(t *testing.T) {
	f := newFixture(t, shop())
	f.api.PrependReactor("list", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return action.GetNamespace() != repairtest.Namespace, nil, apierrors.NewForbidden(action.GetResource().GroupResource(), "", errors.New("no"))
	})
	require.ErrorIs(t, f.doctor(t.Context(), nil), ErrFindings)
	require.Regexp(t, "^The check is incomplete.\nNot checked, for lack of rights: .*\n$", f.printed.String())
}

func TestRaiseLowersNoRequestAndRepeatsNoLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := shop()
		w.Claims[0].Spec.Resources.Requests = core.ResourceList{core.ResourceStorage: resource.MustParse("5Gi")}
		f := newFixture(t, w)
		r := &resize{session: f.session, timeout: time.Minute}
		require.ErrorContains(t, r.raise(t.Context(), w.Cluster().OurClaims(""), 2*size.GiB), "stopped waiting")
		pvc, err := f.api.CoreV1().PersistentVolumeClaims(repairtest.Namespace).Get(t.Context(), "data", meta.GetOptions{})
		require.NoError(t, err)
		require.Equal(t, 5*size.GiB, autogrow.Request(pvc))
		require.Equal(t, "pvc/data: growing to 5Gi\n", f.printed.String())
	})
}
