package chart

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	policy "k8s.io/api/policy/v1"
	storage "k8s.io/api/storage/v1"
	"sigs.k8s.io/yaml"
)

// objects decodes what was rendered of one kind.
func objects[T any](t *testing.T, rendered, kind string) (found []T) {
	t.Helper()
	for document := range strings.SplitSeq(rendered, "\n---\n") {
		if strings.Contains(document, "\nkind: "+kind+"\n") {
			var object T
			require.NoError(t, yaml.UnmarshalStrict([]byte(document), &object))
			found = append(found, object)
		}
	}
	return found
}

func TestPriorityClassesComeWithTheirQuota(t *testing.T) {
	quotas := objects[core.ResourceQuota](t, render(t), "ResourceQuota")
	require.ElementsMatch(t, []string{"system-node-critical", "system-cluster-critical"}, quotas[0].Spec.ScopeSelector.MatchExpressions[0].Values)

	rendered := render(t, "--set", "node.priorityClassName=storage,controller.priorityClassName=")
	require.Empty(t, objects[core.ResourceQuota](t, rendered, "ResourceQuota"))
	require.Equal(t, "storage", objects[apps.DaemonSet](t, rendered, "DaemonSet")[0].Spec.Template.Spec.PriorityClassName)
	require.Empty(t, objects[apps.StatefulSet](t, rendered, "StatefulSet")[0].Spec.Template.Spec.PriorityClassName)
}

func TestPodValues(t *testing.T) {
	const values = `{"podLabels":{"team":"a: b","app.kubernetes.io/name":"other"},"podAnnotations":{"note":"1"},"updateStrategy":{"type":"OnDelete"},` +
		`"livenessProbe":{"failureThreshold":20},"startupProbe":{"periodSeconds":7},"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":` +
		`{"nodeSelectorTerms":[{"matchExpressions":[{"key":"a","operator":"Exists"}]},{"matchExpressions":[{"key":"b","operator":"Exists"}]}]}}}}`
	rendered := render(t, "--set-json", "node="+values, "--set-json", "controller="+values, "--set-json", `groups=[{"name":"big","pools":[]}]`)
	controller, nodes := objects[apps.StatefulSet](t, rendered, "StatefulSet")[0], objects[apps.DaemonSet](t, rendered, "DaemonSet")
	require.EqualValues(t, "OnDelete", controller.Spec.UpdateStrategy.Type)
	require.NotNil(t, controller.Spec.Template.Spec.Affinity.PodAntiAffinity)
	require.Len(t, nodes, 2)
	for _, pod := range []core.PodTemplateSpec{controller.Spec.Template, nodes[0].Spec.Template, nodes[1].Spec.Template} {
		require.Equal(t, "a: b", pod.Labels["team"])
		require.Equal(t, "headroom", pod.Labels["app.kubernetes.io/name"], "a label that selects the pod stays")
		require.Equal(t, "1", pod.Annotations["note"])
		require.EqualValues(t, 20, pod.Spec.Containers[0].LivenessProbe.FailureThreshold)
		require.Equal(t, "/healthz", pod.Spec.Containers[0].LivenessProbe.HTTPGet.Path)
		require.EqualValues(t, 7, pod.Spec.Containers[0].StartupProbe.PeriodSeconds)
		require.Len(t, pod.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms, 2)
	}
	for i, operator := range []core.NodeSelectorOperator{core.NodeSelectorOpNotIn, core.NodeSelectorOpIn} {
		require.EqualValues(t, "OnDelete", nodes[i].Spec.UpdateStrategy.Type)
		for _, term := range nodes[i].Spec.Template.Spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
			require.Len(t, term.MatchExpressions, 2, "no node may match two sets")
			require.Equal(t, operator, term.MatchExpressions[1].Operator)
		}
	}
}

func TestSchedulingValues(t *testing.T) {
	require.Len(t, objects[policy.PodDisruptionBudget](t, render(t), "PodDisruptionBudget"), 1)
	rendered := render(t, "--set", "storageCapacity=false,controller.podDisruptionBudget=false",
		"--set-json", `storageClasses=[{"name":"a","allowedTopologies":[{"matchLabelExpressions":[{"key":"headroom-csi.io/node","values":["n"]}]}]}]`)
	require.Empty(t, objects[policy.PodDisruptionBudget](t, rendered, "PodDisruptionBudget"))
	require.False(t, *objects[storage.CSIDriver](t, rendered, "CSIDriver")[0].Spec.StorageCapacity)
	require.NotContains(t, rendered, "--enable-capacity")
	require.Equal(t, []string{"n"}, objects[storage.StorageClass](t, rendered, "StorageClass")[0].AllowedTopologies[0].MatchLabelExpressions[0].Values)
}

func TestNumbersGivenAsText(t *testing.T) {
	const pool = `pools=[{"name":"default","type":"loop","dir":"/a","thin":true,"overcommit":`
	require.Equal(t,
		render(t, "--set-json", pool+`1.5}]`, "--set", "controller.replicas=3,controller.runAsUser=1000660000"),
		render(t, "--set-json", pool+`"1.5"}]`, "--set-string", "controller.replicas= 3,controller.runAsUser=1000660000"))
	for _, bad := range []string{`"0.5"`, `"1,5"`, `"lots"`} {
		_, err := tryRender(t, "--set-json", pool+bad+`}]`)
		require.ErrorContains(t, err, "/pools/0/overcommit")
	}
}

func TestLivenessGivesABusyDriverMinutes(t *testing.T) {
	rendered := render(t)
	for _, pod := range []core.PodTemplateSpec{objects[apps.StatefulSet](t, rendered, "StatefulSet")[0].Spec.Template, objects[apps.DaemonSet](t, rendered, "DaemonSet")[0].Spec.Template} {
		probe := pod.Spec.Containers[0].LivenessProbe
		require.GreaterOrEqual(t, probe.FailureThreshold*probe.PeriodSeconds, int32(300))
	}
}
