// Command demo grows a mounted xfs volume under a running writer. Run it with `make demo`.
package main

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
	"github.com/headroom-csi/headroom/tests/records"
	"github.com/headroom-csi/headroom/tests/rig"
)

func main() {
	ask := flag.Bool("can-run-here", false, "only say, by the exit code, whether the demo can do without a guest")
	if flag.Parse(); *ask {
		if lab.ProbeHost() == 0 {
			os.Exit(1)
		}
		return
	}
	lab.Enter(func() int {
		if !lab.Here("demo", lab.Mounts) {
			return 0
		}
		return lab.RunScript(demo)
	}, lab.Driver)
}

func demo(s *lab.Script) {
	parent := lab.Shared()
	if lab.InGuest() {
		parent = lab.Scratch()
	}
	driver := rig.Start(s, rig.ThickLoop.LoopPool(rig.DirIn(s, parent), "reserve=0"))
	volume := driver.Create(rig.XFS, 512*size.MiB).Mount()
	fmt.Println("Started the driver on a scratch loop pool and mounted a 512Mi xfs volume.")
	writer := rig.StartWriter(s, volume.DataPath())
	fmt.Println("A writer is appending to it, with an fsync after each record.")
	time.Sleep(500 * time.Millisecond)

	fmt.Printf("\n  size before  %4d MiB\n", volume.Seen()/size.MiB)
	start := time.Now()
	volume.Grow(2 * size.GiB)
	took := time.Since(start)
	volume.RequireSeen()
	fmt.Printf("  size after   %4d MiB\n", volume.Seen()/size.MiB)
	fmt.Printf("  growth took  %.1f ms, in one ControllerExpandVolume call to 2Gi\n", took.Seconds()*1000)

	time.Sleep(500 * time.Millisecond)
	writer.Advance()
	count, written := writer.Stop(), sha256.New()
	for number := range count {
		written.Write(records.Record(number))
	}
	volume.Unmount()
	volume.Fsck()
	data, err := os.ReadFile(volume.Mount().DataPath())
	require.NoError(s, err)
	read := sha256.Sum256(data)
	fmt.Printf("  written      sha256 %.8x (%d records, no error)\n", written.Sum(nil), count)
	fmt.Printf("  read back    sha256 %.8x (after a remount)\n\n", read)
	require.Equal(s, written.Sum(nil), read[:])

	volume.Unmount()
	require.NoError(s, volume.Delete())
	fmt.Println("The checksum holds, and xfs_repair -n finds nothing wrong.")
}
