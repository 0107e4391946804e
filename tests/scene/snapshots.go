package scene

import (
	"encoding/json"
	"fmt"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/tests/rig"
)

const snapshotGroup = "snapshot.storage.k8s.io"

func (s *Scene) snapshotsPath() string {
	return "/apis/" + snapshotGroup + "/v1/namespaces/" + s.Namespace + "/volumesnapshots"
}

// NewSnapshot asks for a snapshot of a claim, and does not wait for it. It is deleted when the test ends.
func (s *Scene) NewSnapshot(name, class, claim string) string {
	s.t.Helper()
	body := fmt.Appendf(nil, `{"apiVersion":"%s/v1","kind":"VolumeSnapshot","metadata":{"name":%q},`+
		`"spec":{"volumeSnapshotClassName":%q,"source":{"persistentVolumeClaimName":%q}}}`, snapshotGroup, name, class, claim)
	require.NoError(s.t, Client.RESTClient().Post().AbsPath(s.snapshotsPath()).SetHeader("Content-Type", "application/json").Body(body).Do(s.Ctx).Error())
	s.t.Cleanup(func() { s.Kubectl("delete", "volumesnapshot", name, "--ignore-not-found", "--wait=false") })
	return name
}

// AwaitSnapshots waits until snapshots are ready.
func (s *Scene) AwaitSnapshots(names ...string) {
	s.t.Helper()
	for _, name := range names {
		s.Eventually("the snapshot "+name+" is ready", func() bool {
			var snapshot struct{ Status struct{ ReadyToUse bool } }
			require.NoError(s.t, json.Unmarshal(rig.Must(Client.RESTClient().Get().AbsPath(s.snapshotsPath(), name).DoRaw(s.Ctx))(s.t), &snapshot))
			return snapshot.Status.ReadyToUse
		})
	}
}

// FromSnapshot returns a ClaimChange that restores a snapshot.
func FromSnapshot(name string) ClaimChange {
	return func(claim *core.PersistentVolumeClaim) {
		claim.Spec.DataSource = &core.TypedLocalObjectReference{APIGroup: new(snapshotGroup), Kind: "VolumeSnapshot", Name: name}
	}
}

// FromClaim returns a ClaimChange that clones a claim.
func FromClaim(name string) ClaimChange {
	return func(claim *core.PersistentVolumeClaim) {
		claim.Spec.DataSource = &core.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: name}
	}
}
