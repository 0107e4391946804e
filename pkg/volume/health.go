package volume

import (
	"errors"
	"fmt"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/fs"
)

// Reason is a kind of ill health.
type Reason string

// The reasons. They are also those of the events on a claim.
const (
	VolumeMissing   Reason = "VolumeMissing"
	VolumeDamaged   Reason = "VolumeDamaged"
	VolumeReadOnly  Reason = "VolumeReadOnly"
	VolumeTooNew    Reason = "VolumeTooNew"
	PoolUnavailable Reason = "PoolUnavailable"
	PoolAtRisk      Reason = "PoolAtRisk"
	// These two, and PoolUnavailable, are the reasons of the events on a node.
	PoolClosed        Reason = "PoolClosed"
	FilesystemMissing Reason = "FilesystemMissing"
)

// Finding is one thing that is wrong with a volume.
type Finding struct {
	Reason  Reason `json:"reason"`
	Message string `json:"message"`
	// Usable says that the data can still be read.
	Usable bool `json:"usable,omitempty"`
}

// Examination is a look at a volume.
type Examination struct {
	Info
	Findings []Finding
	// Mounted is nil unless the volume's filesystem is staged and answers.
	Mounted *fs.State
	// Staging is where it is staged.
	Staging string
	// Changing says that a call was at work, so the figures may not belong together.
	Changing bool
}

// Examine looks at a volume without taking its lock. One that is missing or out of reach is a finding too.
func (m *Manager) Examine(id ID) Examination {
	_, changing := m.busy.Load(id.Key)
	v, err := m.find(id)
	if errors.Is(err, errs.NotFound) {
		return Examination{Findings: []Finding{{Reason: VolumeMissing, Message: "the volume is no longer in its pool: restore it, or delete its claim"}}}
	}
	if err != nil {
		return Examination{Findings: []Finding{{Reason: PoolUnavailable, Message: err.Error()}}}
	}
	e := Examination{Info: v.Info}
	if space, err := v.pool.Space(); err != nil {
		e.add(PoolUnavailable, false, err.Error())
	} else if space.Danger != "" {
		e.add(PoolAtRisk, true, fmt.Sprintf("pool %q: %s", v.Pool, space.Danger))
	}
	switch {
	case errors.Is(v.Problem, errs.Precondition):
		e.add(VolumeTooNew, false, v.Problem.Error())
	case errors.Is(v.Problem, backend.ErrBytesMissing):
		e.add(VolumeMissing, false, v.Problem.Error())
	case v.Problem != nil:
		e.add(VolumeDamaged, false, v.Problem.Error())
	case !v.IsBlock():
		v.examineFilesystem(&e)
	}
	// A growth that began and ended meanwhile shows as a filesystem larger than the size read before.
	_, e.Changing = m.busy.Load(id.Key)
	e.Changing = changing || e.Changing || e.Mounted != nil && e.Mounted.Bytes() > e.Size
	return e
}

// IsStaged reports whether the volume is staged, or may be.
func (m *Manager) IsStaged(id ID) bool {
	use, err := m.useOf(id)
	return err != nil || use.staging != nil
}

func (e *Examination) add(reason Reason, usable bool, message string) {
	e.Findings = append(e.Findings, Finding{reason, message, usable})
}

func (v *volume) examineFilesystem(e *Examination) {
	use, err := v.manager.useOf(v.ID)
	if err != nil || use.staging == nil {
		if damage, ok := v.manager.damage.Load(v.Key); ok {
			e.add(VolumeDamaged, false, fmt.Sprint(damage))
		}
		return
	}
	root, err := fs.OpenRoot(use.staging.Path, use.device)
	if err == nil && root == nil {
		return
	}
	var state fs.State
	if err == nil {
		defer root.Close()
		state, err = fs.Examine(v.filesystem, root, use.device)
	}
	if err != nil {
		e.add(VolumeDamaged, false, fmt.Sprintf("%s has stopped answering (%v): check the disk, then stop its pods so that it is mounted afresh", v.Content, err))
		return
	}
	e.Mounted, e.Staging = &state, use.staging.Path
	if state.HasErrors {
		e.add(VolumeDamaged, true, v.Content+" has recorded errors: stop its pods, and see docs/recovery.md")
	}
	if state.Usage.ReadOnly && !use.staging.Options.ReadOnly() {
		e.add(VolumeReadOnly, true, "the filesystem has been remounted read-only: check the kernel's log, then stop its pods so that it is mounted afresh")
	}
}

// noteDamage remembers what a call learned of an unmounted filesystem, which a look could not see.
func (v *volume) noteDamage(outcome error) {
	if errors.Is(outcome, errs.Damaged) {
		v.manager.damage.Store(v.Key, outcome.Error())
	}
}
