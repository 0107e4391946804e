package chart

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/docs"
)

func TestAlertsFireWhenTheyShould(t *testing.T) {
	_, err := run(t, "promtool", "test", "rules", "tests/chart/testdata/alerts_test.yaml")
	require.NoError(t, err)
}

func TestDashboardQueriesParse(t *testing.T) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	text, err := os.ReadFile(checkout + "/" + cluster.Chart + "/files/dashboard.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &dashboard))
	rules, path := "groups:\n- name: dashboard\n  rules:\n", t.TempDir()+"/rules.yaml"
	for i, panel := range dashboard.Panels {
		rules += fmt.Sprintf("  - {record: panel_%d, expr: %q}\n", i, panel.Targets[0].Expr)
	}
	require.NoError(t, os.WriteFile(path, []byte(rules), 0o600))
	output, err := run(t, "promtool", "check", "rules", path)
	require.NoError(t, err)
	require.Contains(t, output, "8 rules found")
}

func TestMonitoringObjectsAreOptional(t *testing.T) {
	require.NotContains(t, render(t), "monitoring")
	values := t.TempDir() + "/values.yaml"
	require.NoError(t, os.WriteFile(values, []byte(docs.Block(t, "docs/monitoring.md", "podMonitor")), 0o600))
	var kinds []string
	for document := range strings.SplitSeq(render(t, "--values", values, "--show-only", "templates/monitoring.yaml"), "\n---\n") {
		var object unstructured.Unstructured
		require.NoError(t, yaml.UnmarshalStrict([]byte(document), &object))
		require.Equal(t, "prometheus", object.GetLabels()["release"])
		kinds = append(kinds, object.GetKind())
	}
	require.ElementsMatch(t, []string{"PodMonitor", "PrometheusRule", "ConfigMap"}, kinds)
}
