// Package rig sets up real pools, runs the real driver on them, and checks the results from outside.
package rig

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/tests/lab"
)

// T is the part of testing.TB that a rig uses.
type T interface {
	require.TestingT
	Helper()
	Cleanup(func())
	Failed() bool
	Logf(format string, args ...any)
}

// Kind is a kind of pool.
type Kind struct {
	Name      string
	LVM, Thin bool
	// Host is the filesystem under a loop pool, where that matters.
	Host string
}

// The kinds of pool.
var (
	ThickLoop = Kind{Name: "thick-loop"}
	ThinLoop  = Kind{Name: "thin-loop", Thin: true}
	ThickLVM  = Kind{Name: "thick-lvm", LVM: true}
	ThinLVM   = Kind{Name: "thin-lvm", LVM: true, Thin: true}
	Kinds     = []Kind{ThickLoop, ThinLoop, ThickLVM, ThinLVM}

	FreezeLoop     = Kind{Name: "thick-loop-on-ext4", Host: Ext4}
	ThinFreezeLoop = Kind{Name: "thin-loop-on-ext4", Thin: true, Host: Ext4}
	ReflinkLoop    = Kind{Name: "thin-loop-on-xfs", Thin: true, Host: XFS}
	// CopyKinds has a kind for each way of taking a snapshot.
	CopyKinds = []Kind{FreezeLoop, ThinFreezeLoop, ReflinkLoop, ThickLVM, ThinLVM}

	// These could use reflinks, and must not.
	ThickOnXFS   = Kind{Name: "thick-loop-on-xfs", Host: XFS}
	ThickOnBtrfs = Kind{Name: "thick-loop-on-btrfs", Host: Btrfs}
)

// Btrfs is only ever a host.
const Btrfs = "btrfs"

// What a volume can hold.
const (
	Ext4  = "ext4"
	XFS   = "xfs"
	Block = "block"
)

// Need returns what it takes to grow volumes of these contents in this kind of pool.
func (k Kind) Need(contents ...string) (need lab.Need) {
	if k.LVM {
		need |= lab.LVM
	}
	for _, content := range contents {
		if content == Ext4 {
			need |= lab.Ext4Growth
		}
	}
	return need
}

// CopiesLive reports whether a volume of that content can be copied while it is published.
func (k Kind) CopiesLive(content string) bool {
	return content != Block || k.LVM || k.Thin && k.Host != Ext4
}

// Must turns a call's results into its value: Must(call())(t).
func Must[V any](value V, err error) func(T) V {
	return func(t T) V {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

// Dir makes a directory. When the test ends, it goes, with its mounts and the devices on its files.
func Dir(t T) string { return DirIn(t, lab.Scratch()) }

// DirIn is Dir in another place than the lab's scratch filesystem.
func DirIn(t T, parent string) string {
	t.Helper()
	dir, err := os.MkdirTemp(parent, "")
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, lab.Release(dir))
		require.NoError(t, os.RemoveAll(dir))
	})
	return dir
}

// Run runs a program that must succeed, and returns its output.
func Run(t T, args ...string) string {
	t.Helper()
	output, err := lab.Command(context.Background(), args...)
	require.NoError(t, err)
	return strings.TrimSpace(output)
}

// Disk returns a new, sparse block device whose file is in dir.
func Disk(t T, dir string, bytes int64) string {
	t.Helper()
	image := filepath.Join(dir, "disk-"+rand.Text()[:6])
	require.NoError(t, lab.MakeDisk(image, bytes))
	device, err := lab.AttachDisk(image)
	require.NoError(t, err)
	return device
}

// HostFilesystem mounts a new filesystem, for a loop pool to have to itself, and returns where.
func HostFilesystem(t T, filesystem string, bytes int64) string {
	t.Helper()
	dir := Dir(t)
	device, point := Disk(t, dir, bytes), filepath.Join(dir, "mount")
	Run(t, "mkfs."+filesystem, "-q", device)
	Run(t, "mount", "-o", "X-mount.mkdir", device, point)
	return point
}

// Pool is storage for the driver to use.
type Pool struct {
	Kind
	// Dir is a loop pool's directory, or holds the files under a volume group.
	Dir   string
	Group string
	// Devices are the group's physical volumes.
	Devices []string
	// Settings are those of a --pool flag, without the name.
	Settings string
}

// ThinPool is the name of the thin pool in a thin LVM Pool's group.
const ThinPool = "thin"

// ThinSpare is what the driver leaves unpromised in such a thin pool.
const ThinSpare = 4 * size.MiB

// NewPool makes a pool of exactly that many bytes, a multiple of 4 MiB.
func (k Kind) NewPool(t T, bytes int64) *Pool {
	t.Helper()
	dir := Dir(t)
	if k.Host != "" {
		dir = HostFilesystem(t, k.Host, 2*bytes+2*size.GiB)
	}
	if !k.LVM {
		return k.LoopPool(dir, fmt.Sprint("size=", bytes))
	}
	// The dash is there because the device mapper escapes it.
	p := k.Group(dir, "hr-test"+rand.Text()[:8], Disk(t, dir, k.DiskSize(bytes)))
	p.Make(t, bytes)
	return p
}

// LoopPool describes a loop pool in dir.
func (k Kind) LoopPool(dir string, settings ...string) *Pool {
	return &Pool{Kind: k, Dir: dir, Settings: strings.Join(append(settings, fmt.Sprintf("type=loop,dir=%s,thin=%t", dir, k.Thin)), ",")}
}

// DiskSize returns the size of the disk that an LVM pool of that many bytes takes.
func (k Kind) DiskSize(bytes int64) int64 {
	if k.Thin {
		bytes += 256 * size.MiB
	}
	return bytes + size.MiB
}

// Group describes an LVM pool on one device.
func (k Kind) Group(dir, name, device string) *Pool {
	p := &Pool{Kind: k, Dir: dir, Group: name, Devices: []string{device}, Settings: "type=lvm,vg=" + name}
	if k.Thin {
		p.Settings += ",thinpool=" + ThinPool
	}
	return p
}

// Make makes the group of an LVM pool, and its thin pool.
func (p *Pool) Make(t T, bytes int64) {
	t.Helper()
	p.Run(t, "vgcreate", p.Group, p.Devices[0])
	if p.Thin {
		p.Run(t, "lvcreate", "--type", "thin-pool", "--size", fmt.Sprint(bytes+ThinSpare, "b"), "--chunksize", "64k",
			"--poolmetadatasize", "32m", "--poolmetadataspare", "n", "--name", ThinPool, p.Group)
	}
}

// Command returns an lvm command line that sees only this pool's devices.
func (p *Pool) Command(verb string, args ...string) []string {
	filter := `"a|^` + strings.Join(p.Devices, `$|","a|^`) + `$|","r|.*|"`
	return append([]string{"lvm", verb, "--config", `backup{backup=0 archive=0} devices{hints="none" global_filter=[` + filter + "]}"}, args...)
}

// Run runs an lvm command on this pool's devices.
func (p *Pool) Run(t T, verb string, args ...string) string {
	t.Helper()
	return Run(t, p.Command(verb, args...)...)
}

// With returns the pool with more settings.
func (p *Pool) With(settings string) *Pool {
	changed := *p
	changed.Settings += "," + settings
	return &changed
}

// Stored returns the names of all that the pool holds, drafts and deleted volumes included, as its own tools see it.
func (p *Pool) Stored(t T) []string {
	t.Helper()
	if p.LVM {
		return strings.Fields(p.Run(t, "lvs", "--noheadings", "-o", "lv_name", "--select", "lv_name!="+ThinPool, p.Group))
	}
	entries, err := os.ReadDir(filepath.Join(p.Dir, "volumes"))
	require.NoError(t, err)
	names := []string{}
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// PathOf returns the image or the device that holds a volume, as docs/format.md describes it.
func (p *Pool) PathOf(id string) string {
	key := id[strings.LastIndex(id, "-")+1:]
	if p.LVM {
		return "/dev/" + p.Group + "/hr-" + key
	}
	return filepath.Join(p.Dir, "volumes", key, "image")
}
