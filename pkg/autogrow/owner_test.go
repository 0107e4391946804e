package autogrow

import (
	"testing"

	"github.com/stretchr/testify/require"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestOwnersSayWhatTheyWouldDo(t *testing.T) {
	for mark, harm := range map[string]string{"kustomize.toolkit.fluxcd.io/name": "destroy", "meta.helm.sh/release-name": "exact size"} {
		owner := Settings{Limit: gib}.HeldBy(&meta.ObjectMeta{Labels: map[string]string{mark: "app"}})
		require.Contains(t, owner.Harm, harm)
	}
}
