package plugin

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/driver"
)

func (s *session) adoptCommand() *cobra.Command {
	var class string
	cmd := &cobra.Command{
		Use: "adopt NODE [VOLUME ...]", Short: "Make PersistentVolumes for volumes that came back under another node name, or in a new cluster",
		Args: cobra.MinimumNArgs(1), ValidArgsFunction: s.completingNodes(),
		RunE: s.running(func(ctx context.Context, args []string) error { return s.adopt(ctx, args[0], args[1:], class) }),
	}
	cmd.Flags().StringVar(&class, "class", "", "the class of new PersistentVolumes (default: the claim's, or the one class of the volume's pool)")
	s.offerDryRun(cmd)
	return cmd
}

func (s *session) adopt(ctx context.Context, node string, names []string, class string) error {
	v, err := s.loadAll(ctx)
	if err != nil {
		return err
	}
	if !v.answers(node) {
		return fmt.Errorf("node %q is not connected: see `kubectl headroom doctor`", node)
	}
	wanted := func(one *stored) bool {
		return one != nil && one.Node == node && (len(names) == 0 || slices.Contains(names, one.Name))
	}
	var pvs []*core.PersistentVolume
	found := v.orphans()
	for _, one := range found.PersistentVolumes {
		if wanted(one.moved) {
			pvs = append(pvs, rehome(one.pv, one.moved))
		}
	}
	replaced := len(pvs)
	for _, one := range found.Volumes {
		if wanted(one) {
			pv, err := v.revive(one, class)
			if err != nil {
				return fmt.Errorf("volume %s: %w", one.Name, err)
			}
			pvs = append(pvs, pv)
		}
	}
	if len(pvs) < max(len(names), 1) {
		return fmt.Errorf("node %q has no such volume without a PersistentVolume: `kubectl headroom orphans` lists them", node)
	}
	for i, pv := range pvs {
		if err := s.place(ctx, pv, i < replaced); err != nil {
			return err
		}
	}
	return nil
}

// place makes a PersistentVolume. If that is interrupted after the old one has gone, the next run revives the volume.
func (s *session) place(ctx context.Context, pv *core.PersistentVolume, replace bool) error {
	claim := "any claim"
	if ref := pv.Spec.ClaimRef; ref != nil {
		claim = ref.Namespace + "/" + ref.Name
	}
	if !s.dryRun {
		if replace {
			if err := s.retain(ctx, pv.Name); err != nil {
				return err
			}
			if err := s.forget(ctx, pv.Name); err != nil {
				return err
			}
		}
		if _, err := s.client.CoreV1().PersistentVolumes().Create(ctx, pv, meta.CreateOptions{}); err != nil {
			return err
		}
	}
	s.sayf("pv/%s: %s of class %q for %s%s", pv.Name, pv.Spec.Capacity.Storage(), pv.Spec.StorageClassName, claim, map[bool]string{true: " (dry run)"}[s.dryRun])
	return nil
}

// persistentVolumeFor describes a volume that no claim has yet, and that outlives its claim.
func persistentVolumeFor(one *stored, name string) *core.PersistentVolume {
	pv := &core.PersistentVolume{
		ObjectMeta: meta.ObjectMeta{Name: name, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": driver.Name}},
		Spec: core.PersistentVolumeSpec{
			Capacity:                      core.ResourceList{core.ResourceStorage: *resource.NewQuantity(max(one.Size, 1), resource.BinarySI)},
			AccessModes:                   []core.PersistentVolumeAccessMode{core.ReadWriteOnce},
			PersistentVolumeReclaimPolicy: core.PersistentVolumeReclaimRetain,
			PersistentVolumeSource:        core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{Driver: driver.Name, VolumeHandle: one.ID, FSType: one.Content}},
			NodeAffinity: &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{{
				MatchExpressions: []core.NodeSelectorRequirement{{Key: driver.TopologyKey, Operator: core.NodeSelectorOpIn, Values: []string{driver.TopologyValue(one.Node)}}},
			}}}},
		},
	}
	if one.Content == backend.Block {
		pv.Spec.VolumeMode, pv.Spec.CSI.FSType = new(core.PersistentVolumeBlock), ""
	}
	return pv
}

// rehome copies a PersistentVolume, whose id and node cannot be changed in place. Its claim binds to the copy.
func rehome(old *core.PersistentVolume, one *stored) *core.PersistentVolume {
	pv := &core.PersistentVolume{ObjectMeta: meta.ObjectMeta{Name: old.Name, Labels: old.Labels, Annotations: old.Annotations}, Spec: *old.Spec.DeepCopy()}
	pv.Spec.CSI.VolumeHandle, pv.Spec.NodeAffinity = one.ID, persistentVolumeFor(one, "").Spec.NodeAffinity
	// A volume whose claim has gone must not be deleted by being adopted.
	if old.Status.Phase != core.VolumeBound {
		pv.Spec.PersistentVolumeReclaimPolicy = core.PersistentVolumeReclaimRetain
	}
	return pv
}

// revive describes a volume that has no PersistentVolume, reserved for the claim that it was made for.
func (v *view) revive(one *stored, class string) (*core.PersistentVolume, error) {
	name := one.Name
	if len(validation.IsDNS1123Subdomain(name)) > 0 || v.pvs[name] != nil {
		name = "adopted-" + string(onDisk(one.ID).Key)
	}
	pv := persistentVolumeFor(one, name)
	if namespace, claim, ok := strings.Cut(one.Claim, "/"); ok {
		pv.Spec.ClaimRef = &core.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: claim}
	}
	for i, pvc := range v.claims {
		if pvc.Spec.VolumeName == name || pvc.Spec.VolumeName == "" && pvc.Namespace+"/"+pvc.Name == one.Claim {
			pv.Spec.ClaimRef = &core.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: pvc.Namespace, Name: pvc.Name, UID: pvc.UID}
			pv.Spec.AccessModes, class = pvc.Spec.AccessModes, autogrow.ClassName(&v.claims[i])
		}
	}
	if class == "" {
		candidates := slices.DeleteFunc(slices.Sorted(maps.Keys(v.classes)), func(name string) bool {
			return v.classes[name].Provisioner != driver.Name || poolOfClass(v.classes[name]) != one.Pool
		})
		if len(candidates) != 1 {
			return nil, fmt.Errorf("its pool %q has the classes %q: name one with --class", one.Pool, candidates)
		}
		class = candidates[0]
	}
	pv.Spec.StorageClassName = class
	if known := v.classes[class]; known != nil && pv.Spec.VolumeMode == nil {
		pv.Spec.MountOptions = known.MountOptions
	}
	return pv, nil
}
