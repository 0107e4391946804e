// Package autogrow decides whether, when and how far a claim grows. It changes nothing.
package autogrow

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/router"
	"github.com/headroom-csi/headroom/pkg/size"
)

// The annotations of a class or a claim.
const (
	prefix            = driver.Name + "/"
	LimitAnnotation   = prefix + "grow-limit"
	AtAnnotation      = prefix + "grow-at"
	ByAnnotation      = prefix + "grow-by"
	ManagedAnnotation = prefix + "grow-managed"
	// RaisedAnnotation holds the last request that the controller made, so that it lowers no one else's.
	RaisedAnnotation = prefix + "raised-to"
	// NudgeAnnotation is set for a moment to make the resizer read a claim again.
	NudgeAnnotation = prefix + "nudge"
)

const (
	defaultUsedPercent = 80
	defaultByPercent   = 25
)

// Settings are a claim's annotations over its class's.
type Settings struct {
	router.Thresholds
	// Limit is 0 if the claim does not grow by itself.
	Limit int64
	// Managed allows growth behind an owner that re-applies the claim's size.
	Managed bool
}

var annotations = map[string]func(*Settings, string) error{
	LimitAnnotation: func(s *Settings, text string) (err error) {
		if s.Limit, err = size.Parse(text); err == nil && s.Limit > 0 && s.Limit < size.MiB {
			return errs.Invalid.Errorf("that is under 1Mi; add a unit, as in 100Gi, or write 0 to turn growth off")
		}
		return err
	},
	AtAnnotation: func(s *Settings, text string) error {
		amount, err := positiveAmount(text, size.ParseAmount)
		s.UsedPercent, s.FreeBytes = amount.Percent, amount.Bytes
		return err
	},
	ByAnnotation: func(s *Settings, text string) (err error) {
		s.By, err = positiveAmount(text, size.ParseIncrease)
		return err
	},
	ManagedAnnotation: func(s *Settings, text string) (err error) {
		if s.Managed, err = strconv.ParseBool(strings.ToLower(strings.TrimSpace(text))); err != nil {
			return errs.Invalid.Errorf("write true or false")
		}
		return nil
	},
}

func positiveAmount(text string, parse func(string) (size.Amount, error)) (size.Amount, error) {
	amount, err := parse(text)
	if err == nil && amount == (size.Amount{}) {
		err = errs.Invalid.Errorf("it must be above zero")
	}
	return amount, err
}

// SettingsOf reads a claim's settings. The class may be nil. With an error, the claim does not grow.
func SettingsOf(claim *core.PersistentVolumeClaim, class *storage.StorageClass) (Settings, error) {
	given := map[string]string{}
	if class != nil {
		maps.Copy(given, class.Annotations)
	}
	maps.Copy(given, claim.Annotations)
	s := Settings{Thresholds: router.Thresholds{UsedPercent: defaultUsedPercent, By: size.Amount{Percent: defaultByPercent}}}
	for _, key := range slices.Sorted(maps.Keys(given)) {
		if !strings.HasPrefix(key, prefix) || key == RaisedAnnotation || key == NudgeAnnotation {
			continue
		}
		var err error
		if set, ok := annotations[key]; ok {
			err = set(&s, given[key])
		} else {
			err = errs.Invalid.Errorf("there is no such annotation: did you mean %s?", errs.Nearest(key, slices.Sorted(maps.Keys(annotations))))
		}
		if err != nil {
			return Settings{}, fmt.Errorf("%s=%.40q on %s: %w", key, given[key], sourceOf(key, claim), err)
		}
	}
	return s, s.check(claim, given)
}

func sourceOf(key string, claim *core.PersistentVolumeClaim) string {
	if _, ok := claim.Annotations[key]; ok {
		return "the claim"
	}
	return "its class"
}

func (s *Settings) check(claim *core.PersistentVolumeClaim, given map[string]string) error {
	_, hasLimit := given[LimitAnnotation]
	if !hasLimit && claim.Annotations[AtAnnotation]+claim.Annotations[ByAnnotation] != "" {
		return errs.Invalid.Errorf("the claim tunes its growth but has no %s, which turns it on: add one", LimitAnnotation)
	}
	if mode := claim.Spec.VolumeMode; s.Limit > 0 && mode != nil && *mode == core.PersistentVolumeBlock {
		// A class may well serve both kinds.
		if s.Limit = 0; claim.Annotations[LimitAnnotation] != "" {
			return errs.Invalid.Errorf("%s is set, but how full a raw block volume is cannot be seen: raise it by hand", LimitAnnotation)
		}
	}
	return nil
}
