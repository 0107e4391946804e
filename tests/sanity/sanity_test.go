// Package sanity runs csi-sanity against the real driver.
package sanity

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/ginkgo/v2/types"
	"github.com/onsi/gomega"
	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestMain(m *testing.M) { lab.Main(m, lab.Driver) }

// unadvertised matches the specs of the capabilities that the driver does not claim. No other may be skipped.
var unadvertised = regexp.MustCompile(`(?i)snapshot with accessibility|attribute class|ModifyVolume|Controller(Unp|P)ublishVolume|volume lifecycle|(List|Storage)\w*Health|GroupController|get_?node_?info`)

// accessTypes leaves each kind of pool one with -short, since a guest is slow.
func accessTypes(kind rig.Kind) []string {
	switch {
	case !testing.Short():
		return []string{"mount", "block"}
	case kind.Thin:
		return []string{"block"}
	}
	return []string{"mount"}
}

func TestSanity(t *testing.T) {
	var drivers []*rig.Driver
	suites := 0
	for _, kind := range rig.Kinds {
		if !lab.Here(kind.Name, kind.Need(rig.Ext4)) {
			continue
		}
		d := rig.Start(t, kind.NewPool(t, 2*size.GiB))
		drivers = append(drivers, d)
		for _, access := range accessTypes(kind) {
			suites++
			config := sanity.NewTestConfig()
			config.Address, config.TestVolumeAccessType = d.Endpoint(), access
			config.TargetPath, config.StagingPath = filepath.Join(d.Dir, "target"), filepath.Join(d.Dir, "staging")
			config.TestVolumeSize, config.TestVolumeExpandSize = 32*size.MiB, 64*size.MiB
			ginkgo.Describe(kind.Name+"/"+access, func() { t.Cleanup(sanity.GinkgoTest(&config).Finalize) })
		}
	}
	if len(drivers) == 0 {
		return
	}

	var specs types.SpecReports
	ginkgo.ReportAfterSuite("", func(report ginkgo.Report) { specs = report.SpecReports.WithLeafNodeType(types.NodeTypeIt) })
	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	reporter.Succinct, reporter.NoColor = true, true
	ginkgo.RunSpecs(t, "csi-sanity", suite, reporter)

	expansions := 0
	for _, spec := range specs {
		if spec.State == types.SpecStateSkipped {
			require.Regexp(t, unadvertised, spec.FullText(), "skipped: %s", spec.FailureMessage())
		} else if spec.State == types.SpecStatePassed && strings.Contains(spec.FullText(), "ExpandVolume") {
			expansions++
		}
	}
	const expansionSpecs = 7
	require.Equal(t, suites*expansionSpecs, expansions)
	for _, d := range drivers {
		d.RequireNothingHeld()
		rig.Eventually(t, "the pool is empty", func() bool { return len(d.Pool.Stored(t)) == 0 })
	}
}
