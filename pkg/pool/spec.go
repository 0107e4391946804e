package pool

import (
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/size"
)

// DefaultName is the pool that a request gets if it names none.
const DefaultName = "default"

// The types of pool.
const (
	Loop = "loop"
	LVM  = "lvm"
)

// Spec is a parsed --pool flag. See docs/pools.md.
type Spec struct {
	Name          string
	Type          string
	Overcommit    float64
	GrowthReserve size.Amount

	Dir     string
	Size    int64
	Reserve size.Amount
	Thin    bool

	Group    string
	ThinPool string
}

var (
	poolName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,62}$`)
	lvmName  = regexp.MustCompile(`^[a-zA-Z0-9+_][a-zA-Z0-9+_.-]{0,63}$`)
)

// CleanName returns the form in which pool names are compared.
func CleanName(name string) string { return strings.ToLower(strings.TrimSpace(name)) }

type setting struct {
	// only is the one type that has this setting, if not all do.
	only string
	set  func(spec *Spec, value string) error
}

var settings = map[string]setting{
	"name": {"", func(s *Spec, v string) error {
		s.Name = CleanName(v)
		return must(poolName.MatchString(s.Name), "use up to 63 letters, digits, dots, dashes and underscores")
	}},
	"type": {"", func(s *Spec, v string) error {
		s.Type = strings.ToLower(v)
		return must(s.Type == Loop || s.Type == LVM, "use loop or lvm")
	}},
	"overcommit": {"", func(s *Spec, v string) (err error) {
		s.Overcommit, err = strconv.ParseFloat(v, 64)
		return must(err == nil && s.Overcommit >= 1 && s.Overcommit <= 1000, "use a ratio from 1 to 1000, such as 1.5")
	}},
	"growth-reserve": {"", func(s *Spec, v string) (err error) {
		s.GrowthReserve, err = size.ParseAmount(v)
		return err
	}},
	"dir": {Loop, func(s *Spec, v string) (err error) {
		s.Dir, err = filepath.Abs(v)
		return err
	}},
	"size": {Loop, func(s *Spec, v string) (err error) {
		if s.Size, err = size.Parse(v); err != nil {
			return err
		}
		return must(s.Size >= size.MiB, "that is under 1Mi; add a unit, as in 16Gi")
	}},
	"reserve": {Loop, func(s *Spec, v string) (err error) {
		s.Reserve, err = size.ParseAmount(v)
		return err
	}},
	"thin": {Loop, func(s *Spec, v string) (err error) {
		s.Thin, err = strconv.ParseBool(v)
		return must(err == nil, "use true or false")
	}},
	"vg": {LVM, func(s *Spec, v string) error {
		s.Group = v
		return must(lvmName.MatchString(v), "give the volume group's name as vgs shows it")
	}},
	"thinpool": {LVM, func(s *Spec, v string) error {
		s.ThinPool = v
		return must(lvmName.MatchString(v), "give the thin pool's name as lvs shows it, without its group")
	}},
}

func must(holds bool, otherwise string) error {
	if holds {
		return nil
	}
	return errs.Invalid.Errorf("%s", otherwise)
}

// ParseSpecs reads the pools of one node. A loop pool that sets no reserve gets the given one.
func ParseSpecs(texts []string, reserve size.Amount) ([]Spec, error) {
	var specs []Spec
	for _, text := range texts {
		spec, err := parseSpec(text, reserve)
		if err != nil {
			return nil, fmt.Errorf("pool %q: %w", text, err)
		}
		if slices.ContainsFunc(specs, func(other Spec) bool { return other.Name == spec.Name }) {
			return nil, errs.Invalid.Errorf("two pools are named %q: give each its own name", spec.Name)
		}
		specs = append(specs, spec)
	}
	return specs, nil
}

func parseSpec(text string, reserve size.Amount) (Spec, error) {
	spec := Spec{Name: DefaultName, Overcommit: 1, Reserve: reserve, GrowthReserve: size.Amount{Percent: 10}}
	var given []string
	for pair := range strings.SplitSeq(text, ",") {
		key, value, _ := strings.Cut(pair, "=")
		key, value = strings.ToLower(strings.TrimSpace(key)), strings.TrimSpace(value)
		known, ok := settings[key]
		switch {
		case key == "" && value == "":
			continue
		case !ok:
			return Spec{}, errs.Invalid.Errorf("there is no setting %q: did you mean %q?", key, errs.Nearest(key, slices.Sorted(maps.Keys(settings))))
		case value == "":
			return Spec{}, errs.Invalid.Errorf("%s has no value: write %[1]s=VALUE", key)
		case slices.Contains(given, key):
			return Spec{}, errs.Invalid.Errorf("%s is set twice: keep one, and use a --pool flag for each pool", key)
		}
		if err := known.set(&spec, value); err != nil {
			return Spec{}, fmt.Errorf("%s=%s: %w", key, value, err)
		}
		given = append(given, key)
	}
	return spec, spec.check(given)
}

func (s Spec) check(given []string) error {
	if s.Type == "" {
		return errs.Invalid.Errorf("it has no type: add type=loop or type=lvm")
	}
	for _, key := range given {
		if only := settings[key].only; only != "" && only != s.Type {
			return errs.Invalid.Errorf("%s is a setting of type=%s: remove it, or change the type", key, only)
		}
	}
	switch {
	case s.Type == Loop && s.Dir == "":
		return errs.Invalid.Errorf("a loop pool needs a directory: add dir=/PATH")
	case s.Type == LVM && s.Group == "":
		return errs.Invalid.Errorf("an lvm pool needs a volume group: add vg=GROUP")
	case s.Overcommit > 1 && !s.Thin && s.ThinPool == "":
		return errs.Invalid.Errorf("only a thin pool can overcommit: remove overcommit, or add thin=true (loop) or thinpool=LV (lvm)")
	}
	return nil
}
