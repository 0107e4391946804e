package monitor

import (
	"cmp"
	"time"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/router"
)

func (m *Monitor) poolStatuses() (statuses []router.PoolStatus) {
	for _, state := range m.Pools().States() {
		status, err := router.PoolStatus{Name: state.Spec.Name}, state.Err
		if p := state.Pool; p != nil {
			space, spaceErr := p.Space()
			status.ID, status.Danger, status.Closed, err = p.ID(), space.Danger, space.Closed, spaceErr
			status.Size, status.Promised, status.Used = space.Total, space.Promised, space.Used
			status.Free, _ = p.Room(pool.ForGrowth)
			status.FreeForNew, _ = p.Room(pool.ForNewVolume)
		}
		if err != nil {
			status.Error = driver.OneLine(err)
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// Status implements router.NodeService.
func (m *Monitor) Status() router.NodeStatus {
	status := router.NodeStatus{Pools: m.poolStatuses(), Copies: m.Copies(), Findings: m.MissingFilesystems()}
	volumes, err := m.List()
	snapshots, snapshotErr := m.Snapshots()
	if err := cmp.Or(err, snapshotErr); err != nil {
		status.Error = driver.OneLine(err)
	}
	for _, s := range snapshots {
		one := router.SnapshotStatus{ID: s.ID.String(), Pool: s.Pool, Name: s.Name, Claim: s.Claim, Source: s.Source, Size: s.Size, Taken: time.Unix(0, s.Taken), Ready: s.Ready}
		if s.Problem != nil {
			one.Problem = driver.OneLine(s.Problem)
		}
		status.Snapshots = append(status.Snapshots, one)
	}
	for _, info := range volumes {
		examination := m.Examine(info.ID)
		one := router.VolumeStatus{
			ID: info.ID.String(), Pool: info.Pool, Name: info.Name, Claim: info.Claim, Content: info.Content, Size: info.Size, Findings: examination.Findings,
		}
		one.Staged = examination.Mounted != nil || m.IsStaged(info.ID)
		if mounted := examination.Mounted; mounted != nil {
			one.Used, one.Available = &mounted.Usage.Bytes.Used, &mounted.Usage.Bytes.Available
		}
		status.Volumes = append(status.Volumes, one)
	}
	return status
}
