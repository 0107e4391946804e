package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/headroom-csi/headroom/tests/lab"
)

// Patience is how long tests wait for what must happen. It is far above what anything takes, even emulated.
const Patience = 2 * time.Minute

// Eventually waits until a condition holds.
func Eventually(t T, what string, holds func() bool) {
	t.Helper()
	for start, pause := time.Now(), time.Millisecond; !holds(); pause = min(2*pause, 100*time.Millisecond) {
		require.Less(t, time.Since(start), Patience, "waiting until %s", what)
		time.Sleep(pause)
	}
}

// RequireCode checks a call's code, and that its message holds each of the phrases.
func RequireCode(t T, err error, code codes.Code, phrases ...string) {
	t.Helper()
	require.Equal(t, code.String(), status.Code(err).String(), "%v", err)
	for _, phrase := range phrases {
		require.Contains(t, status.Convert(err).Message(), phrase)
	}
}

// Driver is a `headroom standalone` process and a client of it.
type Driver struct {
	csi.ControllerClient
	csi.NodeClient
	// Binary, Args and Env take effect at the next start.
	Binary    string
	Args, Env []string
	// Dir holds the socket, the log, the state directory and the mount points.
	Dir string
	// Pool is the pool named "default".
	Pool *Pool
	// Topology, if set, is where new volumes must be.
	Topology *csi.Topology

	t      T
	cmd    *exec.Cmd
	exited chan struct{}
	conn   *grpc.ClientConn
}

// NewDriver prepares a driver with one pool and further flags.
func NewDriver(t T, pool *Pool, flags ...string) *Driver {
	t.Helper()
	d := &Driver{t: t, Binary: lab.Driver.Path(), Dir: Dir(t), Pool: pool}
	d.Args = []string{"standalone", "--endpoint", d.Endpoint(), "--node-id", "node-a", "--state-dir", d.StateDir(), "--log-level", "debug"}
	if pool != nil {
		d.Args = append(d.Args, "--pool", "name=default,"+pool.Settings)
	}
	d.Args = append(d.Args, flags...)
	t.Cleanup(func() {
		d.Kill()
		if log := d.Log(); t.Failed() {
			t.Logf("the driver's log ended with:\n%s", log[max(0, len(log)-5000):])
		}
	})
	return d
}

// Start starts a driver with one pool and further flags.
func Start(t T, pool *Pool, flags ...string) *Driver {
	t.Helper()
	return NewDriver(t, pool, flags...).Start()
}

// For returns the same driver for use in a subtest, which must not restart it.
func (d *Driver) For(t T) *Driver {
	shared := *d
	shared.t = t
	return &shared
}

// Endpoint returns the driver's address.
func (d *Driver) Endpoint() string { return "unix://" + filepath.Join(d.Dir, "csi.sock") }

// StateDir returns the driver's state directory.
func (d *Driver) StateDir() string { return filepath.Join(d.Dir, "state") }

func (d *Driver) logPath() string { return filepath.Join(d.Dir, "log") }

// Log returns all that the driver has printed since it was last started.
func (d *Driver) Log() string {
	text, _ := os.ReadFile(d.logPath())
	return string(text)
}

// Start starts the process and waits until it serves.
func (d *Driver) Start() *Driver {
	d.t.Helper()
	require.True(d.t, d.TryStart(), "the driver exited: %s", d.Log())
	return d
}

// TryStart reports whether the process came to serve, rather than exit.
func (d *Driver) TryStart() bool {
	d.t.Helper()
	log, err := os.Create(d.logPath())
	require.NoError(d.t, err)
	defer log.Close()
	cmd, exited := exec.CommandContext(context.Background(), d.Binary, d.Args...), make(chan struct{})
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), d.Env...), log, log
	require.NoError(d.t, cmd.Start())
	d.cmd, d.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	Eventually(d.t, "the driver serves or exits", func() bool { return d.Exited() || strings.Contains(d.Log(), "msg=serving") })
	d.conn, err = grpc.NewClient(d.Endpoint(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(d.t, err)
	d.ControllerClient, d.NodeClient = csi.NewControllerClient(d.conn), csi.NewNodeClient(d.conn)
	return !d.Exited()
}

// Exited reports whether the process has ended.
func (d *Driver) Exited() bool {
	select {
	case <-d.exited:
		return true
	default:
		return false
	}
}

// Send sends a signal.
func (d *Driver) Send(signal syscall.Signal) { _ = d.cmd.Process.Signal(signal) }

// Children returns the process ids of the commands that the driver is running.
func (d *Driver) Children() (ids []int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", d.cmd.Process.Pid))
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(text)) {
			ids = append(ids, Must(strconv.Atoi(child))(d.t))
		}
	}
	return ids
}

// KillWithChildren is Kill as the end of a container does it: the commands that the driver runs die too.
// Finding them takes a while, so those that are known die first.
func (d *Driver) KillWithChildren(known []int) {
	kill := func(ids []int) {
		for _, id := range ids {
			_ = syscall.Kill(id, syscall.SIGKILL)
		}
	}
	d.Send(syscall.SIGSTOP)
	kill(known)
	kill(d.Children())
	d.Kill()
}

// Signal sends a signal, waits for the process to end, and returns its exit code.
func (d *Driver) Signal(signal syscall.Signal) int {
	d.t.Helper()
	d.Send(signal)
	Eventually(d.t, "the driver exits", d.Exited)
	return d.cmd.ProcessState.ExitCode()
}

// Kill ends the process at once, if there is one.
func (d *Driver) Kill() {
	if d.conn != nil {
		d.Signal(syscall.SIGKILL)
		_ = d.conn.Close()
	}
}

// Restart kills the process and starts another.
func (d *Driver) Restart() {
	d.t.Helper()
	d.Kill()
	d.Start()
}

// Commands returns the programs that the driver ran during an action.
func (d *Driver) Commands(action func()) (commands []string) {
	before := len(d.Log())
	action()
	for line := range strings.Lines(d.Log()[before:]) {
		if _, rest, ok := strings.Cut(line, `msg="ran command" command=`); ok {
			name, _, _ := strings.Cut(rest, " args=")
			commands = append(commands, strings.Trim(name, `"`))
		}
	}
	return commands
}

// Resident returns the bytes of memory that the process has resident.
func (d *Driver) Resident() int64 {
	d.t.Helper()
	text, err := os.ReadFile(filepath.Join("/proc", strconv.Itoa(d.cmd.Process.Pid), "statm"))
	require.NoError(d.t, err)
	pages, err := strconv.ParseInt(strings.Fields(string(text))[1], 10, 64)
	require.NoError(d.t, err)
	return pages * int64(os.Getpagesize())
}

// Capacity returns the room for new block volumes in a pool.
func (d *Driver) Capacity(pool string) int64 {
	d.t.Helper()
	response, err := d.GetCapacity(context.Background(), &csi.GetCapacityRequest{
		Parameters: map[string]string{"pool": pool}, VolumeCapabilities: []*csi.VolumeCapability{Capability(Block)},
	})
	require.NoError(d.t, err)
	return response.GetAvailableCapacity()
}

// RequireNothingHeld checks that no mount and no loop device of the driver's is left.
func (d *Driver) RequireNothingHeld() {
	d.t.Helper()
	mounts, err := lab.Mounted(d.Dir)
	require.NoError(d.t, err)
	require.Empty(d.t, mounts)
	devices, err := lab.Devices(d.Pool.Dir)
	require.NoError(d.t, err)
	for _, device := range devices {
		if strings.HasPrefix(device.Path, "/dev/loop") {
			require.Contains(d.t, d.Pool.Devices, device.Path, "a loop device is left")
		}
	}
}
