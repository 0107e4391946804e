package plugin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// Orphans is the result of `orphans`.
type Orphans struct {
	// Volumes are on a disk, and nothing refers to them.
	Volumes []*stored `json:"volumes"`
	// PersistentVolumes refer to a volume that is not where they say.
	PersistentVolumes []StrandedPV `json:"persistentVolumes"`
}

// StrandedPV is a PersistentVolume whose volume is out of reach.
type StrandedPV struct {
	Name   string `json:"name"`
	Node   string `json:"node"`
	Claim  string `json:"claim,omitempty"`
	Reason string `json:"reason"`

	pv *core.PersistentVolume
	// moved is the same volume on another node, if it is there.
	moved *stored
}

// onDisk leaves the node out of an id, since a volume that moves keeps the rest.
func onDisk(text string) volume.ID {
	id, _ := volume.ParseID(text)
	id.Node = ""
	return id
}

func (v *view) orphans() Orphans {
	found := Orphans{[]*stored{}, []StrandedPV{}}
	anywhere, referred := map[volume.ID]*stored{}, map[volume.ID]bool{}
	for id, one := range v.stored {
		anywhere[onDisk(id)] = one
	}
	for _, name := range slices.Sorted(maps.Keys(v.pvs)) {
		pv := v.pvs[name]
		id, ours := autogrow.VolumeID(pv)
		if !ours {
			continue
		}
		// A volume that is being deleted goes a moment before its PersistentVolume.
		deleting := pv.Status.Phase == core.VolumeReleased && pv.Spec.PersistentVolumeReclaimPolicy == core.PersistentVolumeReclaimDelete
		if referred[onDisk(id.String())] = true; v.stored[id.String()] == nil && (!deleting || !v.hasPool(v.nodeOf(pv), id.Pool)) {
			found.PersistentVolumes = append(found.PersistentVolumes, v.stranded(pv, id, anywhere[onDisk(id.String())]))
		}
	}
	// The provisioner makes the PersistentVolume after the volume.
	awaited := map[string]bool{}
	for _, c := range v.claims {
		awaited[provisionedName(&c)] = c.Status.Phase == core.ClaimPending
	}
	for _, id := range slices.Sorted(maps.Keys(v.stored)) {
		if one := v.stored[id]; !referred[onDisk(id)] && !awaited[one.Name] {
			found.Volumes = append(found.Volumes, one)
		}
	}
	return found
}

func (v *view) hasPool(node, id string) bool {
	return v.answers(node) && slices.ContainsFunc(v.nodes[node].Pools, func(p router.PoolStatus) bool { return p.ID == id && p.Error == "" })
}

func (v *view) stranded(pv *core.PersistentVolume, id volume.ID, moved *stored) StrandedPV {
	s := StrandedPV{Name: pv.Name, Node: v.nodeOf(pv), pv: pv, moved: moved}
	if ref := pv.Spec.ClaimRef; ref != nil {
		s.Claim = ref.Namespace + "/" + ref.Name
	}
	switch {
	case moved != nil:
		s.Reason = fmt.Sprintf("its volume is now on node %q: run `kubectl headroom adopt %[1]s`", moved.Node)
	case !v.answers(s.Node):
		s.Reason = "its node is not connected"
	case !v.hasPool(s.Node, id.Pool):
		s.Reason = "its pool is not on its node"
	default:
		s.Reason = "its volume is not in its pool"
	}
	return s
}

func (s *session) orphansCommand() *cobra.Command {
	var remove string
	cmd := &cobra.Command{
		Use: "orphans [--delete NAME]", Short: "List volumes that nothing refers to, and PersistentVolumes whose node or pool is gone", Args: cobra.NoArgs,
		RunE: s.running(func(ctx context.Context, _ []string) error {
			v, err := s.loadAll(ctx)
			if err != nil {
				return err
			}
			found := v.orphans()
			if remove != "" {
				return s.removeOrphan(ctx, v, found, remove)
			}
			if err := show(s, found, func() { s.printOrphans(found) }); err != nil || len(found.Volumes)+len(found.PersistentVolumes) == 0 {
				return err
			}
			return ErrFindings
		}),
	}
	cmd.Flags().StringVar(&remove, "delete", "", "delete the volume or PersistentVolume with this name or id")
	s.offerYes(cmd)
	s.offerOutput(cmd)
	return cmd
}

func (s *session) printOrphans(found Orphans) {
	var volumes, pvs []row
	for _, one := range found.Volumes {
		volumes = append(volumes, row{cells: []string{one.Name, one.Node, one.Pool, rough(one.Size), cmp.Or(one.Claim, "-")}})
	}
	for _, one := range found.PersistentVolumes {
		pvs = append(pvs, row{cells: []string{one.Name, one.Node, cmp.Or(one.Claim, "-"), one.Reason}})
	}
	if len(volumes) > 0 {
		s.table([]string{"VOLUME", "NODE", "POOL", "SIZE", "MADE FOR"}, volumes)
	}
	if len(pvs) > 0 {
		s.table([]string{"PERSISTENTVOLUME", "NODE", "CLAIM", "REASON"}, pvs)
	}
	if len(volumes)+len(pvs) == 0 {
		s.notef("There are no orphans.")
	}
}

func (s *session) removeOrphan(ctx context.Context, v *view, found Orphans, name string) error {
	if i := slices.IndexFunc(found.PersistentVolumes, func(p StrandedPV) bool { return p.Name == name }); i >= 0 {
		return s.release(ctx, v, found.PersistentVolumes[i:i+1], name)
	}
	matches := slices.DeleteFunc(found.Volumes, func(one *stored) bool { return one.Name != name && one.ID != name })
	if len(matches) != 1 {
		return fmt.Errorf("%d orphans are called %q: `kubectl headroom orphans -o yaml` lists them with their ids", len(matches), name)
	}
	orphan := matches[0]
	s.notef("This deletes all data of the %s volume on node %q that was made for %s.", rough(orphan.Size), orphan.Node, cmp.Or(orphan.Claim, "no claim"))
	if err := s.confirm(name); err != nil {
		return err
	}
	// The provisioner deletes a volume whose claim is gone. So this takes the right to make PersistentVolumes, and no back door.
	pv := persistentVolumeFor(orphan, "orphan-"+string(onDisk(orphan.ID).Key))
	pv.Spec.PersistentVolumeReclaimPolicy = core.PersistentVolumeReclaimDelete
	pv.Spec.ClaimRef = &core.ObjectReference{Namespace: s.driverNamespace, Name: pv.Name, UID: "00000000-0000-0000-0000-000000000000"}
	if _, err := s.client.CoreV1().PersistentVolumes().Create(ctx, pv, meta.CreateOptions{}); err != nil {
		return err
	}
	if err := s.awaitGone(ctx, pv.Name); err != nil {
		return fmt.Errorf("%w: the events of pv/%s say why", err, pv.Name)
	}
	s.sayf("volume %s deleted", name)
	return nil
}

func (s *session) awaitGone(ctx context.Context, pv string) error {
	return wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
		_, err := s.client.CoreV1().PersistentVolumes().Get(ctx, pv, meta.GetOptions{})
		return err != nil, ignoreNotFound(err)
	})
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
