package router

import (
	"time"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// Thresholds say when and how far a volume grows by itself.
type Thresholds struct {
	// It grows when UsedPercent is used, or if that is 0, when only FreeBytes are left.
	UsedPercent float64     `json:"usedPercent,omitempty"`
	FreeBytes   int64       `json:"freeBytes,omitempty"`
	By          size.Amount `json:"by"`
}

// Order tells a node to look after a volume.
type Order struct {
	ID string `json:"id"`
	// Claim is "namespace/name". Empty means that the order is withdrawn.
	Claim string `json:"claim,omitempty"`
	// Grow is zero for a volume that does not grow by itself.
	Grow Thresholds `json:"grow,omitzero"`
}

// Orders is what goes down to a node.
type Orders struct {
	// Complete withdraws every order that is not in the list.
	Complete bool    `json:"complete,omitempty"`
	List     []Order `json:"list"`
	// Unwell has the ids of whose findings the controller knows, with "" for the node's own. The node reports
	// their Health even if it is good, since after a restart it does not know what it has to withdraw.
	Unwell []string `json:"unwell,omitempty"`
}

// Report is what comes up about one volume. It has Health or Need. With no ID, it is the Health of the node itself.
type Report struct {
	ID     string  `json:"id"`
	Health *Health `json:"health,omitempty"`
	Need   *Need   `json:"need,omitempty"`
}

// Health is sent when it changes.
type Health struct {
	Findings []volume.Finding `json:"findings"`
	Since    time.Time        `json:"since"`
}

// Need asks for a larger claim. All its figures are from one look, taken while no growth ran.
type Need struct {
	// Size is the device's. Want is 0 when the need has passed.
	Size int64 `json:"size"`
	Want int64 `json:"want"`
	// Most is the largest size that the pool and the filesystem allow now.
	Most int64  `json:"most"`
	Why  string `json:"why"`
}

// NodeStatus describes a node's storage.
type NodeStatus struct {
	Name      string `json:"name"`
	Connected bool   `json:"connected"`
	// Since is when it connected to the replica, or if it is away, when it left.
	Since time.Time `json:"since,omitzero"`
	// Error says why a connected node gave no answer.
	Error     string           `json:"error,omitempty"`
	Pools     []PoolStatus     `json:"pools"`
	Volumes   []VolumeStatus   `json:"volumes"`
	Snapshots []SnapshotStatus `json:"snapshots,omitempty"`
	Copies    []volume.Copy    `json:"copies,omitempty"`
	// Findings are those that belong to no one pool.
	Findings []volume.Finding `json:"findings,omitempty"`
}

// SnapshotStatus describes a snapshot on a disk.
type SnapshotStatus struct {
	ID   string `json:"id"`
	Pool string `json:"pool"`
	// Name is the one in CSI, and Claim is "namespace/name" of the VolumeSnapshot that it was taken for.
	Name    string    `json:"name"`
	Claim   string    `json:"claim,omitempty"`
	Source  string    `json:"source"`
	Size    int64     `json:"size"`
	Taken   time.Time `json:"taken"`
	Ready   bool      `json:"ready"`
	Problem string    `json:"problem,omitempty"`
}

// PoolStatus describes a pool, in bytes.
type PoolStatus struct {
	Name string `json:"name"`
	ID   string `json:"id,omitempty"`
	// Error says why the pool is unavailable, and Danger why its volumes' writes may soon fail.
	Error  string `json:"error,omitempty"`
	Danger string `json:"danger,omitempty"`
	// Closed says why it takes no new volume.
	Closed   string `json:"closed,omitempty"`
	Size     int64  `json:"size"`
	Promised int64  `json:"promised"`
	Used     int64  `json:"used"`
	// Free is what growth can take, and FreeForNew what a new volume can.
	Free       int64 `json:"free"`
	FreeForNew int64 `json:"freeForNew"`
}

// VolumeStatus describes a volume on a disk.
type VolumeStatus struct {
	ID   string `json:"id"`
	Pool string `json:"pool"`
	// Name, Claim and Content are from the volume's record.
	Name    string `json:"name"`
	Claim   string `json:"claim,omitempty"`
	Content string `json:"content"`
	Size    int64  `json:"size"`
	Staged  bool   `json:"staged,omitempty"`
	// Used and Available are known only for a mounted filesystem.
	Used      *int64           `json:"used,omitempty"`
	Available *int64           `json:"available,omitempty"`
	Findings  []volume.Finding `json:"findings,omitempty"`
}
