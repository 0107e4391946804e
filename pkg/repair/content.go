package repair

import (
	"cmp"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// SnapshotContent has the fields of a VolumeSnapshotContent that repairs use.
type SnapshotContent struct {
	meta.TypeMeta   `json:",inline"`
	meta.ObjectMeta `json:"metadata"`
	Spec            ContentSpec   `json:"spec"`
	Status          ContentStatus `json:"status,omitzero"`
}

// ContentSpec is a SnapshotContent's spec.
type ContentSpec struct {
	Driver            string               `json:"driver"`
	DeletionPolicy    string               `json:"deletionPolicy"`
	Source            ContentSource        `json:"source"`
	VolumeSnapshotRef core.ObjectReference `json:"volumeSnapshotRef"`
}

// ContentSource has the volume to take a snapshot of, or a snapshot that exists.
type ContentSource struct {
	VolumeHandle   string `json:"volumeHandle,omitempty"`
	SnapshotHandle string `json:"snapshotHandle,omitempty"`
}

// ContentStatus is a SnapshotContent's status. Its handle is the one that restores and deletions use.
type ContentStatus struct {
	SnapshotHandle string `json:"snapshotHandle,omitempty"`
}

func (s SnapshotContent) handle() string {
	return cmp.Or(s.Status.SnapshotHandle, s.Spec.Source.SnapshotHandle)
}

// id returns the snapshot's id, if it is the driver's. For one that is still being taken, that is the id that it will get.
func (s SnapshotContent) id() (volume.ID, bool) {
	if s.Spec.Driver != driver.Name {
		return volume.ID{}, false
	}
	if s.handle() != "" {
		id, err := volume.ParseSnapshotID(s.handle())
		return id, err == nil
	}
	id, err := volume.ParseID(s.Spec.Source.VolumeHandle)
	id.Snapshot, id.Key = true, volume.SnapshotKeyOf("snapshot-"+string(s.Spec.VolumeSnapshotRef.UID))
	return id, err == nil
}

// contentFor describes a snapshot that is on a disk, reserved for a VolumeSnapshot.
func contentFor(one *Snapshot, name, policy string, reservedFor core.ObjectReference) *SnapshotContent {
	return &SnapshotContent{
		TypeMeta:   meta.TypeMeta{APIVersion: "snapshot.storage.k8s.io/v1", Kind: "VolumeSnapshotContent"},
		ObjectMeta: meta.ObjectMeta{Name: name},
		Spec:       ContentSpec{Driver: driver.Name, DeletionPolicy: policy, Source: ContentSource{SnapshotHandle: one.ID}, VolumeSnapshotRef: reservedFor},
	}
}
