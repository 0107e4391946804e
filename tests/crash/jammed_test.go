package crash

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/docs"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/rig"
)

const jammingDraft = "hr-new-0123456789abcdef0123456789abcdef"

// snapshotByHand makes a thin snapshot that has our tag.
func (s *sweep) snapshotByHand(name string) {
	s.d.Pool.Run(s, "lvcreate", "--snapshot", s.v.Path(), "--name", name, "--addtag", "headroom-csi.io/format=1")
}

func (s *sweep) thinPoolDevice() string {
	return strings.ReplaceAll(s.d.Pool.Group, "-", "--") + "-" + rig.ThinPool + "-tpool"
}

// jam leaves the thin pool as lvcreate does if it dies just after the kernel has made the named snapshot.
func (s *sweep) jam(name string) {
	pool, backup := s.d.Pool, filepath.Join(s.d.Dir, "metadata")
	pool.Run(s, "vgcfgbackup", "--file", backup, pool.Group)
	const before = "zero_new_blocks = 1\n"
	text := string(rig.Must(os.ReadFile(backup))(s))
	require.Contains(s, text, before)
	require.NoError(s, os.WriteFile(backup, []byte(strings.Replace(text, before, fmt.Sprintf("%smessage1 { create = %q }\n", before, name), 1)), 0o600))
	pool.Run(s, "vgcfgrestore", "--force", "--yes", "--file", backup, pool.Group)
	transaction := rig.Must(strconv.Atoi(pool.Run(s, "lvs", "--noheadings", "-o", "transaction_id", pool.Group+"/"+rig.ThinPool)))(s)
	rig.Run(s, "dmsetup", "message", s.thinPoolDevice(), "0", fmt.Sprint("set_transaction_id ", transaction, " ", transaction-1))
}

func TestJammedThinPoolIsRepaired(t *testing.T) {
	cases := map[string]func(*sweep){
		"at start, after a reboot": func(s *sweep) {
			s.d.Kill()
			s.snapshotByHand(jammingDraft)
			s.jam(jammingDraft)
			s.d.Pool.Run(s, "vgchange", "--activate", "n", s.d.Pool.Group)
			s.d.Start()
			require.NotContains(s, s.d.Pool.Stored(s), jammingDraft)
		},
		"by the next call": func(s *sweep) {
			s.snapshotByHand(jammingDraft)
			s.jam(jammingDraft)
			require.NoError(s, s.v.Snapshot().Delete())
		},
	}
	for name, jam := range cases {
		lab.Run(t, name, lab.LVM, func(t *testing.T) {
			s := newSweep(t, rig.ThinLVM, rig.Block)
			s.reach(created)
			jam(s)
			require.Contains(t, s.d.Log(), "removed a thin device")
			s.d.Restart()
			s.check(false)
		})
	}
}

func TestJammingDeviceThatMayHoldDataIsKept(t *testing.T) {
	if testing.Short() {
		t.Skip("`make crash` runs this")
	}
	for reason, name := range map[string]string{"not our draft": "theirs", "may hold data": jammingDraft} {
		lab.Run(t, reason, lab.LVM, func(t *testing.T) {
			s := newSweep(t, rig.ThinLVM, rig.Block)
			s.reach(created)
			s.snapshotByHand(name)
			if name == jammingDraft {
				s.snapshotByHand("later")
			}
			s.jam(name)
			snapshot := s.v.PlanSnapshot()
			require.ErrorContains(t, snapshot.Take(), "already contain thin device")
			require.Contains(t, s.d.Log(), reason)

			// The device is still there, or the kernel would refuse this.
			id := s.d.Pool.Run(t, "lvs", "--noheadings", "-o", "thin_id", s.d.Pool.Group+"/"+name)
			rig.Run(t, "env", "POOL="+s.thinPoolDevice(), "ID="+id, "sh", "-ec", docs.Block(t, "docs/recovery.md", "dmsetup message"))
			require.NoError(t, snapshot.Finish())
		})
	}
}
