package conformance

import (
	"encoding/json"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/onsi/ginkgo/v2/types"
	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/rig"
)

type skip struct{ pattern, reason string }

// leftOut are the specs that are not started, by name.
var leftOut = []skip{
	{`\[Disruptive\]`, "it restarts kubelet over SSH, which the nodes lack"},
	{`\[Feature:Windows\]`, "it is for Windows"},
	{`stress|performance`, "it is a load test, which needs real nodes"},
	{`volumeLimits`, "the driver sets no limit on a node's volumes"},
	{`filesystem volmode.* restored snapshot`, "the suite gives this pattern no type of snapshot; the spec runs on ext4, xfs and block"},
	{`any volume data source`, "it needs the images of a volume populator and its validator"},
}

// skippedBySuite are the reasons for which the suite may skip a spec, by its message.
var skippedBySuite = []skip{
	{`volume type "(InlineVolume|PreprovisionedPV)"`, "the suite can make only dynamic volumes for an external driver"},
	{`InlineVolumeAttributes|volume type "CSIInlineVolume"`, "the driver serves generic ephemeral volumes, and not CSI inline ones"},
	{`doesn't support (ext3|ntfs)`, "the filesystems are ext4 and xfs"},
	{`only supports singleNodeVolume|doesn't support RWX|support ROX`, "a volume is on one node"},
	{`multiple PVs with the same volumeHandle`, "a volume is staged in one place, so it has one PersistentVolume"},
	{`VolumeAttributesClass`, "the driver has no VolumeAttributesClass"},
	{`group snapshots`, "the driver has no group snapshots"},
	{`immediate is not compatible with a multi-topology|ephemeral volumes with immediate binding`, "the suite does not bind ephemeral volumes at once on a driver with topology"},
	{`volume type ".*" is (not )?ephemeral|covered by block volume case|Skipping CSIInlineVolume test`, "the spec runs with another type of volume"},
	{`Block volumes do not support mount options|not valid for Block|test for block mode|raw block volumes cannot be read-only|Test for Block volumes is not implemented|non-filesystem volume mode`,
		"the suite runs the spec only on filesystems"},
}

func reasonFor(text string, skips []skip) string {
	for _, s := range skips {
		if regexp.MustCompile(s.pattern).MatchString(text) {
			return s.reason
		}
	}
	return ""
}

// checkReport counts the outcomes, and fails if a spec was skipped for a reason that is not stated here.
func checkReport(t *testing.T, path string) {
	t.Helper()
	var reports []types.Report
	require.NoError(t, json.Unmarshal(rig.Must(os.ReadFile(path))(t), &reports))
	require.Len(t, reports, 1)
	counts, focused := map[string]int{}, regexp.MustCompile(focusPattern())
	for _, spec := range reports[0].SpecReports {
		name, outcome := spec.FullText(), spec.State.String()
		if !focused.MatchString(name) {
			continue
		}
		if spec.State == types.SpecStateSkipped {
			reason := reasonFor(spec.Failure.Message, skippedBySuite)
			if spec.Failure.Message == "" {
				reason = reasonFor(name, leftOut)
			}
			if reason == "" {
				t.Errorf("skipped for no stated reason (%s): %s", strings.TrimSpace(spec.Failure.Message), name)
			}
			outcome += ": " + reason
		}
		counts[outcome]++
	}
	for _, outcome := range slices.Sorted(maps.Keys(counts)) {
		t.Logf("%4d %s", counts[outcome], outcome)
	}
	require.Positive(t, counts[types.SpecStatePassed.String()])
}
