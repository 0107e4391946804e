package autogrow

import (
	"testing"

	"github.com/stretchr/testify/require"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
)

func annotated(pairs ...string) meta.ObjectMeta {
	object := meta.ObjectMeta{}
	for i := 0; i < len(pairs); i += 2 {
		meta.SetMetaDataAnnotation(&object, prefix+pairs[i], pairs[i+1])
	}
	return object
}

func TestTheClaimWinsOverItsClass(t *testing.T) {
	class := &storage.StorageClass{ObjectMeta: annotated("grow-limit", "10Gi", "grow-at", "90%", "grow-by", "100 %")}
	claim := &core.PersistentVolumeClaim{ObjectMeta: annotated("grow-at", " 2GiB ", "grow-managed", "TRUE", "raised-to", "x")}
	got, err := SettingsOf(claim, class)
	require.NoError(t, err)
	require.Equal(t, Settings{router.Thresholds{FreeBytes: 2 * gib, By: size.Amount{Percent: 100}}, 10 * gib, true}, got)

	claim.Spec.VolumeMode = new(core.PersistentVolumeBlock)
	got, err = SettingsOf(claim, class)
	require.NoError(t, err)
	require.Zero(t, got.Limit)

	claim.ObjectMeta = annotated("grow-limit", "1G")
	_, err = SettingsOf(claim, nil)
	require.ErrorContains(t, err, "raw block")
}

func TestBadSettingsAreNamed(t *testing.T) {
	for _, c := range [][3]string{
		{"grow-limit", "100", "add a unit"}, {"grow-limit", "", "not a size"}, {"grow-limit", "1GB", "ambiguous"},
		{"grow-at", "80", "ambiguous"}, {"grow-at", "100%", "not a percentage"}, {"grow-by", "0%", "above zero"},
		{"grow-managed", "yes please", "true or false"}, {"growlimit", "1Gi", "did you mean " + LimitAnnotation},
	} {
		got, err := SettingsOf(&core.PersistentVolumeClaim{}, &storage.StorageClass{ObjectMeta: annotated("grow-limit", "1Gi", c[0], c[1])})
		require.ErrorContains(t, err, prefix+c[0]+`="`+c[1]+`" on its class`)
		require.ErrorContains(t, err, c[2])
		require.Zero(t, got.Limit)
	}
	_, err := SettingsOf(&core.PersistentVolumeClaim{ObjectMeta: annotated("grow-at", "50%")}, nil)
	require.ErrorContains(t, err, "has no "+LimitAnnotation)
}

func FuzzSettings(f *testing.F) {
	f.Add("1Gi", "80%", "25%")
	f.Fuzz(func(t *testing.T, limit, at, by string) {
		if s, err := SettingsOf(&core.PersistentVolumeClaim{ObjectMeta: annotated("grow-limit", limit, "grow-at", at, "grow-by", by)}, nil); err == nil {
			want, _ := Decide(s.Thresholds, gib, ext4(gib, 1000*mib, 0), Pace{})
			require.True(t, want == 0 || want > gib && want <= size.Max, want)
		}
	})
}

func TestAllowance(t *testing.T) {
	list := func(name core.ResourceName, quantity string) core.ResourceList {
		return core.ResourceList{name: resource.MustParse(quantity)}
	}
	quota := func(name string, of core.ResourceName, used, hard string) core.ResourceQuota {
		return core.ResourceQuota{ObjectMeta: meta.ObjectMeta{Name: name}, Status: core.ResourceQuotaStatus{Used: list(of, used), Hard: list(of, hard)}}
	}
	claim := &core.PersistentVolumeClaim{Spec: core.PersistentVolumeClaimSpec{StorageClassName: new("fast")}}
	claim.Spec.Resources.Requests = list(core.ResourceStorage, "1Gi")
	rules := Rules{Quotas: []core.ResourceQuota{
		quota("all", "requests.storage", "5Gi", "9Gi"),
		quota("fast", "fast.storageclass.storage.k8s.io/requests.storage", "1Gi", "4Gi"),
		quota("slow", "slow.storageclass.storage.k8s.io/requests.storage", "1Gi", "1Gi"),
	}}
	require.Equal(t, Allowance{4 * gib, `the ResourceQuota "fast"`}, rules.Allow(claim, 0))
	require.Equal(t, 2*gib, rules.Allow(claim, 2*gib).Most)
	rules.Ranges = []core.LimitRange{{Spec: core.LimitRangeSpec{Limits: []core.LimitRangeItem{{Type: core.LimitTypePersistentVolumeClaim, Max: list(core.ResourceStorage, "3Gi")}}}}}
	require.Equal(t, 3*gib, rules.Allow(claim, 0).Most)
}
