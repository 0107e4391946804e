package e2e

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/autogrow"
	"github.com/headroom-csi/headroom/tests/cluster"
	"github.com/headroom-csi/headroom/tests/rig"
	"github.com/headroom-csi/headroom/tests/scene"
)

// metricsOf returns what those of the driver's pods of one component expose that answer.
func metricsOf(s *scene.Scene, component string) (all string) {
	for _, pod := range strings.Fields(s.Driver("get", "pods", "--selector=app.kubernetes.io/component="+component, "--output=jsonpath={.items[*].metadata.name}")) {
		text, _ := s.Try("get", "--request-timeout=5s", "--raw", "/api/v1/namespaces/"+cluster.Namespace+"/pods/"+pod+":9809/proxy/metrics")
		all += text
	}
	return all
}

// spoilExt4 makes the kernel record an error in a pod's volume, and returns its device.
func spoilExt4(s *scene.Scene, pod *scene.Pod, volume string) string {
	device := strings.Fields(s.Kubectl("exec", pod.Name, "--", "grep", "/volumes/"+volume, "/proc/mounts"))[0]
	s.OnNode(pod.Node, "sh", "-c", "echo test >/sys/fs/ext4/"+strings.TrimPrefix(device, "/dev/")+"/trigger_fs_error")
	return device
}

func TestDashboardAlertsAndDocsNameRealMetrics(t *testing.T) {
	s := scene.New(t)
	claim := s.NewClaim("data", "headroom", "16Mi", limit("32Mi"), scene.Annotated(autogrow.AtAnnotation, "1Gi"))
	pod := s.Run("writer", node1, claim)
	s.AwaitEvent(claim, "AutoGrowAtLimit:")
	spoilExt4(s, pod, claim)
	s.AwaitEvent(claim, "VolumeDamaged:")
	exposed := "\n" + metricsOf(s, "node") + metricsOf(s, "controller")

	name, documented := regexp.MustCompile(`headroom_[a-z_]+`), ""
	for _, file := range []string{cluster.Chart + "/files/alerts.yaml", cluster.Chart + "/files/dashboard.json", "docs/monitoring.md"} {
		documented = string(rig.Must(os.ReadFile("../../" + file))(t))
		used := name.FindAllString(documented, -1)
		require.NotEmpty(t, used)
		for _, metric := range used {
			require.Regexp(t, `\n(# TYPE )?`+metric+`[{ ]`, exposed, "%s names %s", file, metric)
		}
	}
	for _, match := range regexp.MustCompile(`# TYPE (headroom_\w+)`).FindAllStringSubmatch(exposed, -1) {
		require.Contains(t, documented, match[1])
	}
}

func TestIdleDriverAsksTheAPIForNothing(t *testing.T) {
	s := scene.New(t)
	s.Run("writer", "", s.NewClaim("data", "headroom", "64Mi", limit("1Gi")))
	requests := func() int { return rig.Must(scene.Cluster.OwnRequests())(t) }
	before := requests()
	require.Positive(t, before, "the audit log shows the driver's start")
	require.Never(t, func() bool { return requests() != before }, 30*time.Second, 5*time.Second)
}
