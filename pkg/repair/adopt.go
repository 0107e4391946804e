package repair

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// AdoptRequest is the arguments of `adopt`.
type AdoptRequest struct {
	Node string
	// Names has names or ids of volumes and snapshots. None means all.
	Names []string
	Class string
	// Claim is "namespace/name", in place of the claim in the one volume's record.
	Claim string
}

func (r AdoptRequest) wants(node, name, id string) bool {
	return node == r.Node && (len(r.Names) == 0 || slices.Contains(r.Names, name) || slices.Contains(r.Names, id))
}

// Adoption is what `adopt` would do.
type Adoption struct {
	Volumes   []VolumeAdoption
	Snapshots []SnapshotAdoption
	// Notes say what is left out.
	Notes []string
}

// VolumeAdoption makes a PersistentVolume.
type VolumeAdoption struct {
	PV *core.PersistentVolume
	// Rebind says that PV exists as it was read, and only its claimRef is to change.
	Rebind bool
	// StandIn is set if PV replaces one of its name. It is made first, unless an earlier run did so, and deleted last.
	StandIn *core.PersistentVolume
	// Old is the one to delete, if it is still there. Made says that an earlier run made PV.
	Old  Object
	Made bool
}

// SnapshotAdoption makes a VolumeSnapshotContent, or if that has a UID, gives it a new handle.
type SnapshotAdoption struct {
	Content *SnapshotContent
	Handle  string
}

// Adopt plans `adopt`.
func (c *Cluster) Adopt(r AdoptRequest) (Adoption, error) {
	found, err := c.Orphans()
	if err == nil {
		err = c.checkRequest(r)
	}
	if err != nil {
		return Adoption{}, err
	}
	var a Adoption
	for _, id := range sortedKeys(c.Volumes) {
		one := c.Volumes[id]
		if !r.wants(one.Node, one.Name, one.ID) {
			continue
		}
		step, err := c.adoptVolume(one, r, found)
		if err != nil {
			return Adoption{}, fmt.Errorf("volume %s: %w", one.Name, err)
		}
		if step.PV != nil {
			a.Volumes = append(a.Volumes, step)
		}
	}
	if r.Claim == "" {
		c.adoptSnapshots(&a, r, found)
	}
	// A name that needs no step may be one that an interrupted run finished.
	isAbsent := func(name string) bool { return !c.holds(r.Node, name) }
	if len(a.Volumes)+len(a.Snapshots) == 0 || slices.ContainsFunc(r.Names, isAbsent) {
		nothing := fmt.Sprintf("node %q has no such volume or snapshot to adopt: `kubectl headroom orphans` lists them", r.Node)
		return Adoption{}, errors.New(strings.Join(append(a.Notes, nothing), "; "))
	}
	return a, nil
}

func (c *Cluster) holds(node, nameOrID string) bool {
	status := c.Storage[node]
	return slices.ContainsFunc(status.Volumes, func(v router.VolumeStatus) bool { return v.Name == nameOrID || v.ID == nameOrID }) ||
		slices.ContainsFunc(status.Snapshots, func(s router.SnapshotStatus) bool { return s.Name == nameOrID || s.ID == nameOrID })
}

// Within keeps the steps that an earlier plan had too. What was made between two reads of the state looks like an orphan once.
func (a Adoption) Within(earlier Adoption) Adoption {
	a.Volumes = slices.DeleteFunc(slices.Clone(a.Volumes), func(step VolumeAdoption) bool {
		return !slices.ContainsFunc(earlier.Volumes, func(other VolumeAdoption) bool { return other.PV.Name == step.PV.Name })
	})
	a.Snapshots = slices.DeleteFunc(slices.Clone(a.Snapshots), func(step SnapshotAdoption) bool {
		return !slices.ContainsFunc(earlier.Snapshots, func(other SnapshotAdoption) bool { return other.Handle == step.Handle })
	})
	return a
}

func (c *Cluster) checkRequest(r AdoptRequest) error {
	if err := c.checkKnown(r.Node); err != nil {
		return err
	}
	namespace, name, _ := strings.Cut(r.Claim, "/")
	switch {
	case !c.Answers(r.Node):
		return fmt.Errorf("node %q is not connected: see `kubectl headroom doctor`", r.Node)
	case r.Claim == "":
		return nil
	case len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0:
		return fmt.Errorf("--claim %q: write NAMESPACE/NAME", r.Claim)
	case len(r.Names) != 1:
		return errors.New("--claim is for one volume: name it after the node")
	}
	return nil
}

// adoptVolume returns an empty step for a volume that needs none.
func (c *Cluster) adoptVolume(one *Volume, r AdoptRequest, found Orphans) (VolumeAdoption, error) {
	if slices.Contains(found.Volumes, one) {
		pv, err := c.revive(one, r, found)
		return VolumeAdoption{PV: pv}, err
	}
	if saved := savedIn(c.pvs[standInName(one.ID)]); saved != nil {
		return c.replace(saved, one, r)
	}
	for _, lost := range found.PersistentVolumes {
		if lost.at.verdict == moved && idOn(one.Node, lost.at.id) == one.ID {
			return c.replace(lost.pv, one, r)
		}
	}
	if r.Claim == "" {
		return VolumeAdoption{}, nil
	}
	for i, pv := range c.PVs {
		if pv.Spec.CSI != nil && pv.Spec.CSI.VolumeHandle == one.ID {
			return c.rebind(&c.PVs[i], one, r.Claim)
		}
	}
	return VolumeAdoption{}, nil
}

// replace can start at any point of an earlier run, from the definition that it saved.
func (c *Cluster) replace(definition *core.PersistentVolume, one *Volume, r AdoptRequest) (step VolumeAdoption, err error) {
	if r.Claim != "" {
		return step, fmt.Errorf("it still has pv/%s: adopt it without --claim first", definition.Name)
	}
	step.PV = c.rehome(definition, one)
	old := c.pvs[definition.Name]
	id, _ := autogrow.VolumeID(old)
	switch {
	case old == nil:
	case id.String() == one.ID:
		step.Made = true
	case !volume.SameOnDisk(id.String(), one.ID):
		return step, fmt.Errorf("pv/%s now names another volume: delete pv/%s, which an interrupted run left", old.Name, standInName(one.ID))
	case c.Volumes[id.String()] != nil:
		return step, fmt.Errorf("pv/%s has its volume again: delete pv/%s, which an interrupted run left", old.Name, standInName(one.ID))
	default:
		if err := c.checkUnused(old); err != nil {
			return step, err
		}
		step.Old = Object{Name: old.Name, UID: old.UID}
	}
	step.StandIn, err = c.standInFor(step.PV)
	return step, err
}

func (c *Cluster) adoptSnapshots(a *Adoption, r AdoptRequest, found Orphans) {
	for _, lost := range found.SnapshotContents {
		one := c.Snapshots[idOn(r.Node, lost.at.id)]
		if one != nil && r.wants(one.Node, one.Name, one.ID) {
			a.Snapshots = append(a.Snapshots, SnapshotAdoption{lost.content, one.ID})
		}
	}
	for _, one := range found.Snapshots {
		switch {
		case !r.wants(one.Node, one.Name, one.ID):
		case c.NoSnapshotAPI:
			a.Notes = append(a.Notes, fmt.Sprintf("snapshot %s is left out, as %v", one.Name, errNoSnapshotAPI))
		case slices.ContainsFunc(c.Contents, func(s SnapshotContent) bool { return s.Name == disposalName(one.ID) }):
			a.Notes = append(a.Notes, fmt.Sprintf("snapshot %s is left out, as its deletion has begun", one.Name))
		default:
			namespace, name, _ := strings.Cut(cmp.Or(one.Claim, "default/"+adoptedName(one.ID)), "/")
			content := contentFor(one, adoptedName(one.ID), "Retain", core.ObjectReference{Namespace: namespace, Name: name})
			a.Snapshots = append(a.Snapshots, SnapshotAdoption{content, one.ID})
		}
	}
}
