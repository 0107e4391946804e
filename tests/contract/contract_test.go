// Package contract runs the backends' contract on each kind of pool.
package contract

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/backend"
	"github.com/headroom-csi/headroom/pkg/backend/backendtest"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestContract(t *testing.T) {
	for _, kind := range append([]rig.Kind{rig.ThinFreezeLoop, rig.ThickOnBtrfs}, rig.Kinds...) {
		lab.Run(t, kind.Name, kind.Need(), func(t *testing.T) {
			specs, err := pool.ParseSpecs([]string{kind.NewPool(t, backendtest.PoolSize).Settings}, size.Amount{})
			require.NoError(t, err)
			state, err := os.OpenRoot(rig.Dir(t))
			require.NoError(t, err)
			defer state.Close()
			backendtest.Run(t, func() (backend.Backend, error) { return pool.Open(t.Context(), specs[0], state) })
		})
	}
}
