package pool

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
)

func TestSpecIsTheSameHoweverItIsTyped(t *testing.T) {
	want := Spec{
		Name: "fast", Type: Loop, Dir: "/Data/my pool", Size: 1536 * size.MiB, Thin: true, Overcommit: 2,
		Reserve: size.Amount{Percent: 25}, GrowthReserve: size.Amount{Bytes: size.GiB},
	}
	pairs := [][2]string{
		{"name", "fast"}, {"type", "loop"}, {"dir", "/Data/my pool/"}, {"size", "1.5Gi"}, {"thin", "true"},
		{"overcommit", "2"}, {"reserve", "25%"}, {"growth-reserve", "1Gi"},
	}
	random := rand.New(rand.NewPCG(3, 3))
	sloppy := func(text string, anyCase bool) string {
		if anyCase && random.IntN(2) == 0 {
			text = strings.ToUpper(text)
		}
		return strings.Repeat(" ", random.IntN(2)) + text + strings.Repeat("\t", random.IntN(2))
	}
	for range 500 {
		var text string
		for _, i := range random.Perm(len(pairs)) {
			text += sloppy(pairs[i][0], true) + "=" + sloppy(pairs[i][1], pairs[i][0] != "dir") + ","
		}
		got, err := ParseSpecs([]string{text}, size.Amount{})
		require.NoError(t, err, text)
		require.Equal(t, []Spec{want}, got, text)
	}
}

func TestSpecDefaults(t *testing.T) {
	reserve := size.Amount{Bytes: size.GiB}
	got, err := ParseSpecs([]string{"type=lvm,vg=Data"}, reserve)
	require.NoError(t, err)
	require.Equal(t, []Spec{{Name: "default", Type: LVM, Group: "Data", Overcommit: 1, Reserve: reserve, GrowthReserve: size.Amount{Percent: 10}}}, got)
}

func TestBadSpecsNameTheFix(t *testing.T) {
	for text, phrase := range map[string]string{
		"":                                         "add type=",
		"type=zfs":                                 "loop or lvm",
		"type=loop":                                "add dir=",
		"type=lvm":                                 "add vg=",
		"type=loop,dir=/a,thinpol=x":               `"thinpool"`,
		"type=loop,dir=/a,growth_reserve=1%":       `"growth-reserve"`,
		"type=loop,dir=/a,vg=b":                    "type=lvm",
		"type=lvm,vg=b,thin=true":                  "type=loop",
		"type=lvm,vg=--force":                      "as vgs shows",
		"type=lvm,vg=a,thinpool=a/b":               "without its group",
		"type=loop,dir=/a,dir=/b":                  "twice",
		"type=loop,dir":                            "dir=VALUE",
		"type=loop,dir=/a,size=16":                 "add a unit",
		"type=loop,dir=/a,size=16GB":               "16Gi",
		"type=loop,dir=/a,overcommit=2":            "thin=true",
		"type=loop,dir=/a,thin=true,overcommit=.5": "from 1",
		"type=loop,dir=/a,thin=1,overcommit=NaN":   "from 1",
		"type=loop,dir=/a,name=a b":                "letters",
		"type=loop,dir=/a|type=loop,dir=/b":        "own name",
	} {
		_, err := ParseSpecs(strings.Split(text, "|"), size.Amount{})
		require.ErrorIs(t, err, errs.Invalid, text)
		require.ErrorContains(t, err, phrase, text)
	}
}

func FuzzSpec(f *testing.F) {
	f.Add("name=a,type=loop,dir=/a,size=1Gi,thin=true,overcommit=2")
	f.Add("type=lvm,vg=a,thinpool=b")
	f.Fuzz(func(t *testing.T, text string) {
		if spec, err := parseSpec(text, size.Amount{}); err == nil {
			require.True(t, strings.HasPrefix(spec.Dir, "/") != (spec.Group != "") && spec.Overcommit >= 1)
			require.NotRegexp(t, `^-|[/ ]`, spec.Group)
		}
	})
}
