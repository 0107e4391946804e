// Package lab runs tests where they can run: on the host, in private mount and
// process namespaces, or else in a QEMU guest. It removes the devices that they leave.
//
// A test binary runs twice. The host pass runs the cases that the host can and
// lists the rest; the guest pass runs those; and the two lists must agree.
package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/sys"
)

// Need is a set of things that a test takes from the machine.
type Need int

// The needs.
const (
	// Mounts is root, namespaces, loop devices and xfs.
	Mounts Need = 1 << iota
	Ext4Growth
	LVM
	// Disposable is a kernel that the test may leave in any state. No host offers one.
	Disposable
)

const (
	// forceGuestVariable, set to anything, keeps every test off the host.
	forceGuestVariable = "HEADROOM_LAB_GUEST"

	passVariable    = "HEADROOM_LAB_PASS"
	hostCanVariable = "HEADROOM_LAB_HOST_CAN"
	sharedVariable  = "HEADROOM_LAB_SHARED"

	hostPass, guestPass   = "host", "guest"
	leftList, claimedList = "left-to-guest", "run-in-guest"
)

// Main is a package's TestMain. It compiles the programs first, since that is slow in a guest.
func Main(m *testing.M, programs ...Program) { Enter(m.Run, programs...) }

// Enter runs body once in each pass that is needed, and exits.
func Enter(body func() int, programs ...Program) {
	code, err := 0, error(nil)
	switch os.Getenv(passVariable) {
	case "":
		err = supervise(programs)
	case hostPass:
		if err = enterHostPass(); err == nil {
			code = body()
		}
	default:
		code = body()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		code = 1
	}
	os.Exit(code)
}

// InGuest reports whether this is the guest pass.
func InGuest() bool { return os.Getenv(passVariable) == guestPass }

// Shared returns a directory on the host's own filesystem, which both passes can write to.
func Shared() string { return os.Getenv(sharedVariable) }

// Scratch returns a directory on a sparse filesystem of several TiB.
func Scratch() string {
	if InGuest() {
		return GuestScratch
	}
	return filepath.Join(Shared(), "s")
}

func hostCan() Need {
	can, _ := strconv.Atoi(os.Getenv(hostCanVariable))
	return Need(can)
}

// Here reports whether the named case belongs to this pass. If not, the other pass runs it.
func Here(name string, need Need) bool {
	need |= Mounts
	if hostCan()&need == need {
		return !InGuest()
	}
	list := leftList
	if InGuest() {
		list = claimedList
	}
	file, err := os.OpenFile(filepath.Join(Shared(), list), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err == nil {
		_, err = file.WriteString(name + "\n")
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		panic(fmt.Sprintf("lab: %v: does the package's TestMain call lab.Main?", err))
	}
	return InGuest()
}

// Run runs a subtest or sub-benchmark in the pass that can.
func Run[T interface {
	Name() string
	Run(name string, body func(T)) bool
}](t T, name string, need Need, body func(T)) {
	if Here(t.Name()+"/"+name, need) {
		t.Run(name, body)
	}
}

func readList(shared, name string) []string {
	text, _ := os.ReadFile(filepath.Join(shared, name))
	return slices.Compact(slices.Sorted(strings.Lines(string(text))))
}

// ProbeHost returns the needs that this machine meets.
func ProbeHost() (can Need) {
	if os.Getenv(forceGuestVariable) != "" || !sys.HasCapability(unix.CAP_SYS_ADMIN) || !opens("/dev/loop-control") {
		return 0
	}
	// Opening a filesystem type loads its module.
	fd, err := unix.Fsopen("xfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0
	}
	_ = unix.Close(fd)
	can = Mounts
	if sys.HasCapability(unix.CAP_SYS_RESOURCE) {
		can |= Ext4Growth
	}
	if opens("/dev/mapper/control") {
		can |= LVM
	}
	return can
}

func opens(path string) bool {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	return err == nil && file.Close() == nil
}
