// Package suite builds Kubernetes' external storage tests, without the rest of its end-to-end suite.
package suite

import (
	"flag"
	"testing"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"k8s.io/kubernetes/test/e2e/framework"
	"k8s.io/kubernetes/test/e2e/framework/config"
	"k8s.io/kubernetes/test/e2e/framework/testfiles"
	_ "k8s.io/kubernetes/test/e2e/storage/external" // Its flag --storage.testdriver defines the specs.
	manifests "k8s.io/kubernetes/test/e2e/testing-manifests"
)

func init() {
	framework.RegisterCommonFlags(flag.CommandLine)
	framework.RegisterClusterFlags(flag.CommandLine)
	config.CopyFlags(config.Flags, flag.CommandLine)
	testfiles.AddFileSource(manifests.GetE2ETestingManifestsFS())
}

func TestExternalStorage(t *testing.T) {
	framework.AfterReadingAllFlags(&framework.TestContext)
	gomega.RegisterFailHandler(framework.Fail)
	suite, reporter := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(t, "external storage", suite, reporter)
}
