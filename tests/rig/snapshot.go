package rig

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
)

// Snapshot makes the calls for one snapshot.
type Snapshot struct {
	Name, ID string
	Of       *Volume
	// Last is the driver's last answer.
	Last *csi.Snapshot
}

// PlanSnapshot describes a snapshot without taking it.
func (v *Volume) PlanSnapshot() *Snapshot { return &Snapshot{Name: "snapshot-" + randomName(), Of: v} }

// Snapshot takes a snapshot and waits until it is ready.
func (v *Volume) Snapshot() *Snapshot {
	v.d.t.Helper()
	s := v.PlanSnapshot()
	require.NoError(v.d.t, s.Finish())
	return s
}

// Take calls CreateSnapshot.
func (s *Snapshot) Take() error {
	response, err := s.Of.d.CreateSnapshot(s.Of.Context, &csi.CreateSnapshotRequest{Name: s.Name, SourceVolumeId: s.Of.ID})
	if err == nil {
		s.ID, s.Last = response.GetSnapshot().GetSnapshotId(), response.GetSnapshot()
	}
	return err
}

// Finish repeats Take, as the snapshotter does, until it fails or the snapshot is ready.
func (s *Snapshot) Finish() (err error) {
	Eventually(s.Of.d.t, "the snapshot is ready", func() bool { err = s.Take(); return err != nil || s.Last.GetReadyToUse() })
	return err
}

// Delete calls DeleteSnapshot.
func (s *Snapshot) Delete() error {
	_, err := s.Of.d.DeleteSnapshot(s.Of.Context, &csi.DeleteSnapshotRequest{SnapshotId: s.ID})
	return err
}

// Listed returns what ListSnapshots says of the snapshot, or nil.
func (s *Snapshot) Listed() *csi.Snapshot {
	s.Of.d.t.Helper()
	response, err := s.Of.d.ListSnapshots(s.Of.Context, &csi.ListSnapshotsRequest{})
	require.NoError(s.Of.d.t, err)
	for _, entry := range response.GetEntries() {
		if entry.GetSnapshot().GetSnapshotId() == s.ID {
			return entry.GetSnapshot()
		}
	}
	return nil
}

// PlanRestore describes a volume to be made from the snapshot.
func (s *Snapshot) PlanRestore(bytes int64) *Volume {
	v := s.Of.d.Plan(s.Of.Content, bytes)
	v.Source = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: s.ID}}}
	return v
}

// PlanClone describes a volume to be made from this one.
func (v *Volume) PlanClone(bytes int64) *Volume {
	clone := v.d.Plan(v.Content, bytes)
	clone.Source = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: v.ID}}}
	return clone
}

// Made creates a planned volume.
func (v *Volume) Made() *Volume {
	v.d.t.Helper()
	require.NoError(v.d.t, v.Create())
	return v
}

// In sets the pool of a planned volume.
func (v *Volume) In(pool string) *Volume {
	v.Parameters = map[string]string{"pool": pool}
	return v
}

// Adopt returns a planned volume as it would be planned on this driver.
func (d *Driver) Adopt(planned *Volume) *Volume {
	v := d.Plan(planned.Content, planned.Size)
	v.Source = planned.Source
	return v
}
