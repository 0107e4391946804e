package crash

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

var cutsPerKind = flag.Int("cuts", 26, "power cuts for each kind of pool")

const (
	// powerVariable makes the test binary the job of a guest that is about to lose power.
	powerVariable  = "HEADROOM_POWER_CUT"
	driverVariable = "HEADROOM_POWER_DRIVER"
	journalFile    = "journal"
	powerPool      = 16 * gib
)

// entry is a line of the journal, which is on the host. It is written before a call, and after it is acknowledged.
type entry struct {
	Event             string
	Name, ID, Content string `json:",omitempty"`
	Size, Records     int64  `json:",omitempty"`
}

// The events.
const (
	creating, creation = "creating", "created"
	growing, growth    = "growing", "grown"
	deleting, deletion = "deleting", "deleted"
	written            = "written"
	verified           = "verified"
)

func readJournal(dir string) (entries []entry) {
	text, _ := os.ReadFile(filepath.Join(dir, journalFile))
	for line := range bytes.Lines(text) {
		var e entry
		if json.Unmarshal(line, &e) == nil {
			entries = append(entries, e)
		}
	}
	return entries
}

func TestPowerCuts(t *testing.T) {
	// This test makes its own guests, from the host pass.
	if lab.InGuest() {
		return
	}
	kinds, cuts := rig.Kinds, *cutsPerKind
	if testing.Short() {
		kinds, cuts = []rig.Kind{rig.ThickLVM}, 1
	}
	for _, kind := range kinds {
		t.Run(kind.Name, func(t *testing.T) {
			t.Parallel()
			dir := filepath.Join(lab.Shared(), "power-"+kind.Name)
			guest := lab.Guest{Shared: dir, MemoryMiB: 1024, HonestDisks: true, Scratch: dir + "/vda", Disks: []string{dir + "/vdb"}}
			guest.Job = lab.Job{
				Args: []string{rig.Must(os.Executable())(t)}, Dir: "/",
				Env: []string{"PATH=" + lab.ToolPath(), powerVariable + "=" + kind.Name, driverVariable + "=" + lab.Driver.Path()},
			}
			require.NoError(t, os.Mkdir(dir, 0o700))
			defer func() { require.NoError(t, os.RemoveAll(dir)) }()
			require.NoError(t, lab.MakeScratchDisk(guest.Scratch))
			require.NoError(t, lab.MakeDisk(guest.Disks[0], kind.DiskSize(powerPool)))
			c, landed := cutter{t, guest, newRandom(t), map[string]time.Duration{}}, map[string]int{}
			for cut := range cuts {
				landed[c.boot([]string{creating, growing, deleting}[cut%3])]++
			}
			c.boot(verified)
			t.Logf("%d cuts with no loss; the last event before each: %v", cuts, landed)
		})
	}
}

// cutter boots one guest again and again.
type cutter struct {
	*testing.T
	guest  lab.Guest
	random *rand.Rand
	// took is how long each kind of call took when it was timed.
	took map[string]time.Duration
}

// boot runs the guest, which checks all that was acknowledged and then works on. It kills
// QEMU soon after the guest next logs the target, and returns the last call that was logged.
func (c cutter) boot(target string) string {
	var output bytes.Buffer
	c.guest.Output = &output
	file := rig.Must(os.OpenFile(filepath.Join(c.guest.Shared, journalFile), os.O_RDONLY|os.O_CREATE, 0o600))(c)
	defer file.Close()
	rig.Must(file.Seek(0, io.SeekEnd))(c)
	ctx, cut := context.WithCancel(c.Context())
	defer cut()
	ended := make(chan error, 1)
	go func() { ended <- c.guest.Run(ctx) }()
	var unread []byte
	await := func(event string) time.Time {
		for start := time.Now(); ; time.Sleep(5 * time.Millisecond) {
			unread = append(unread, rig.Must(io.ReadAll(file))(c)...)
			if _, rest, ok := bytes.Cut(unread, []byte(`"Event":"`+event+`"`)); ok {
				unread = rest
				return time.Now()
			}
			select {
			case err := <-ended:
				require.FailNow(c, "the guest found a fault", "%v\n%s", err, output.String())
			default:
				require.Less(c, time.Since(start), 5*rig.Patience)
			}
		}
	}
	await(verified)
	if target != verified {
		if c.took[target] == 0 {
			began := await(target)
			c.took[target] = await(map[string]string{creating: creation, growing: growth, deleting: deletion}[target]).Sub(began)
		}
		await(target)
		time.Sleep(time.Duration(c.random.Float64() * float64(c.took[target])))
	}
	cut()
	require.ErrorIs(c, <-ended, context.Canceled, "%s", &output)
	entries := slices.DeleteFunc(readJournal(c.guest.Shared), func(e entry) bool { return e.Event == written })
	return entries[len(entries)-1].Event
}

// life is the guest's side.
type life struct {
	*lab.Script
	d       *rig.Driver
	journal *os.File
}

func (l life) log(event string, v *rig.Volume, count int64) {
	line := rig.Must(json.Marshal(entry{event, v.Name, v.ID, v.Content, v.Size, count}))(l)
	// The newline first ends a line that a cut has torn.
	rig.Must(l.journal.Write(fmt.Appendf(nil, "\n%s\n", line)))(l)
}

func powerPoolOf(s *lab.Script, kind rig.Kind, first bool) *rig.Pool {
	dir := filepath.Join(lab.Scratch(), "pool")
	require.NoError(s, os.MkdirAll(dir, 0o700))
	if !kind.LVM {
		return kind.LoopPool(dir, fmt.Sprint("size=", powerPool))
	}
	pool := kind.Group(dir, "power", "/dev/vdb")
	if first {
		pool.Make(s, powerPool)
	}
	return pool
}

func liveUntilCut(s *lab.Script, kindName string) {
	kind := rig.Kinds[slices.IndexFunc(rig.Kinds, func(k rig.Kind) bool { return k.Name == kindName })]
	history := readJournal(lab.Shared())
	l := life{Script: s, d: rig.NewDriver(s, powerPoolOf(s, kind, len(history) == 0).With("growth-reserve=0"))}
	l.journal = rig.Must(os.OpenFile(filepath.Join(lab.Shared(), journalFile), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600))(s)
	l.d.Binary = os.Getenv(driverVariable)
	l.d.Start()
	kept := l.verify(history)
	if len(kept) == 0 {
		// mkfs and mkdir of the first boot are not under test.
		rig.Run(s, "sync")
		kept = []*rig.Volume{l.create(rig.Ext4).Mount(), l.create(rig.XFS).Mount()}
	}
	for _, v := range kept {
		l.keepWriting(v)
	}
	l.log(verified, &rig.Volume{}, 0)
	for turn := rand.IntN(6); ; turn++ {
		passing := l.create(contents[turn%3])
		if turn%2 == 0 {
			l.grow(kept[turn/2%2])
		} else {
			l.grow(passing)
		}
		l.log(deleting, passing, 0)
		require.NoError(l, passing.Delete())
		l.log(deletion, passing, 0)
	}
}

func (l life) create(content string) *rig.Volume {
	v := foresee(l, l.d, l.d.Plan(content, max(smallest[content], 32*mib)))
	l.log(creating, v, 0)
	require.NoError(l, v.Create())
	l.log(creation, v, 0)
	return v
}

func (l life) grow(v *rig.Volume) {
	l.log(growing, v, 0)
	v.Grow(v.Size + 16*mib)
	l.log(growth, v, 0)
}

// keepWriting appends to a volume, and logs on the host what fsync has acknowledged.
func (l life) keepWriting(v *rig.Volume) {
	first, _ := records.Count(v.DataPath())
	writer, named := rig.Must(records.Start(v.DataPath(), first, 40*time.Millisecond))(l), *v
	logged := int64(-1)
	report := func() {
		if count := writer.Acknowledged(); count > logged {
			l.log(written, &named, count)
			logged = count
		}
	}
	rig.Eventually(l, "a record is acknowledged", func() bool { return writer.Acknowledged() > first })
	report()
	go func() {
		for ; writer.Err() == nil; time.Sleep(20 * time.Millisecond) {
			report()
		}
		panic(writer.Err())
	}()
}

// verify checks the pool against the journal, finishes what was cut, and returns the volumes that are written to.
func (l life) verify(history []entry) (kept []*rig.Volume) {
	latest := map[string]entry{}
	for _, e := range history {
		before := latest[e.Name]
		if e.Event == written {
			before.Records, e = e.Records, entry{}
			latest[before.Name] = before
		} else if e.Records = before.Records; e.Name != "" {
			latest[e.Name] = e
		}
	}
	stored := strings.Join(l.d.Pool.Stored(l), " ")
	for _, name := range slices.Sorted(maps.Keys(latest)) {
		e := latest[name]
		v := l.d.Plan(e.Content, e.Size)
		v.Name, v.ID = e.Name, e.ID
		exists := slices.Contains(strings.Fields(strings.ReplaceAll(stored, "hr-", "")), e.ID[len(e.ID)-32:])
		switch e.Event {
		case deletion:
			require.False(l, exists, "the deleted volume %s is back", name)
			continue
		case creating, deleting:
		default:
			require.True(l, exists, "the volume %s is lost", name)
		}
		if exists {
			l.verifyVolume(v, e)
		}
		if e.Records > 0 {
			kept = append(kept, v)
			continue
		}
		l.log(deleting, v, 0)
		require.NoError(l, v.Delete())
		l.log(deletion, v, 0)
	}
	requireAccountsAddUp(l, l.d, powerPool, kept...)
	for _, v := range kept {
		v.Mount()
	}
	return kept
}

func (l life) verifyVolume(v *rig.Volume, last entry) {
	// Mounting replays the journal.
	v.Mount()
	require.GreaterOrEqual(l, rig.Length(l, v.Path()), last.Size, "an acknowledged size went back")
	if last.Records > 0 {
		rig.RequireRecords(l, v.DataPath(), last.Records)
	}
	if last.Event == growing {
		v.Grow(last.Size + 16*mib)
		l.log(growth, v, 0)
	}
	v.RequireSeen()
	v.Unmount()
	v.Fsck()
}
