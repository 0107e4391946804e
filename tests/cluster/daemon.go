package cluster

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/tests/lab"
)

const controlSocket = "control.sock"

// part is a process or a node that the daemon keeps running until it is told to kill it.
type part struct {
	run func(ctx context.Context, output io.Writer) error
	log string

	mu   sync.Mutex
	kill func()
}

func (p *part) start() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.kill != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	p.kill = func() { cancel(); running.Wait() }
	running.Go(func() {
		output, err := os.OpenFile(p.log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
		if err != nil {
			log.Fatal(err)
		}
		defer output.Close()
		for ctx.Err() == nil {
			log.Println(p.log, "ended:", p.run(ctx, output))
			time.Sleep(200 * time.Millisecond)
		}
	})
}

func (p *part) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.kill != nil {
		p.kill()
		p.kill = nil
	}
}

func program(log, dir string, args ...string) *part {
	return &part{log: log, run: func(ctx context.Context, output io.Writer) error {
		cmd := exec.CommandContext(ctx, args[0], args[1:]...)
		cmd.Dir, cmd.Stdout, cmd.Stderr = dir, output, output
		return cmd.Run()
	}}
}

// runAll runs command lines whose words have no spaces.
func runAll(ctx context.Context, lines ...string) error {
	for _, line := range lines {
		if _, err := lab.Command(ctx, strings.Fields(line)...); err != nil {
			return err
		}
	}
	return nil
}

func makeNetwork(ctx context.Context) error {
	lines := []string{
		"ip link set lo up",
		"ip link add nodes address 52:54:00:00:00:ff up type bridge", "ip address add " + hostAddress + "/24 dev nodes",
	}
	for i, node := range Nodes {
		lines = append(lines, "ip tuntap add "+node+" mode tap", "ip link set "+node+" master nodes up", "ip route add "+podNetwork(i)+" via "+nodeAddress(i))
	}
	if err := runAll(ctx, lines...); err != nil {
		return err
	}
	return os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0)
}

func (c *Cluster) node(index int) *part {
	name := Nodes[index]
	return &part{log: c.path(name, "qemu.log"), run: lab.Machine{
		Kernel: c.Kernel, Settings: "ROOT_DISK=/dev/vda net.ifnames=0", Console: c.path(name, "console.log"), MemoryMiB: 4096,
		Disks: []string{c.path(name, "vda"), c.path(name, "vdb"), c.path(name, "vdc"), c.path(name, "vdd")},
		Devices: []string{
			"-netdev", "tap,id=net,script=no,downscript=no,ifname=" + name,
			"-device", fmt.Sprintf("virtio-net-pci,romfile=,netdev=net,mac=52:54:00:00:00:%02x", index+1),
			"-device", "virtio-rng-pci",
		},
	}.Run}
}

// Daemon is the first process of the cluster's namespaces. File 3 is the listener that leads to the API server.
func (c *Cluster) Daemon(ctx context.Context) error {
	if err := unix.Mount("proc", "/proc", "proc", 0, ""); err != nil {
		return err
	}
	inherited := os.NewFile(3, "entrance")
	entrance, err := net.FileListener(inherited)
	if err != nil {
		return err
	}
	_ = inherited.Close()
	if err := makeNetwork(ctx); err != nil {
		return err
	}
	go relay(ctx, entrance)

	parts := map[string]*part{}
	for name, args := range c.controlPlane() {
		parts[name] = program(c.path(name+".log"), c.Dir, args...)
	}
	for i, name := range Nodes {
		parts[name] = c.node(i)
	}
	for name, p := range parts {
		if !c.Bare || name == "etcd" || name == "kube-apiserver" {
			p.start()
		}
	}
	control, err := new(net.ListenConfig).Listen(ctx, "unix", c.path(controlSocket))
	if err != nil {
		return err
	}
	return http.Serve(control, controls(parts))
}

func controls(parts map[string]*part) http.Handler {
	mux := http.NewServeMux()
	for name, p := range parts {
		mux.HandleFunc("/start/"+name, func(http.ResponseWriter, *http.Request) { p.start() })
		mux.HandleFunc("/kill/"+name, func(http.ResponseWriter, *http.Request) { p.stop() })
		if index := slices.Index(Nodes, name); index >= 0 {
			agent := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: nodeAddress(index) + agentPort})
			agent.Transport = &http.Transport{DisableKeepAlives: true}
			mux.Handle("/run/"+name, agent)
		}
	}
	mux.HandleFunc("/quit", func(http.ResponseWriter, *http.Request) {
		for _, p := range parts {
			p.stop()
		}
		os.Exit(0)
	})
	return mux
}

func relay(ctx context.Context, entrance net.Listener) {
	for {
		outside, err := entrance.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			defer func() { _ = outside.Close() }()
			inside, err := new(net.Dialer).DialContext(ctx, "tcp", "127.0.0.1:443")
			if err != nil {
				return
			}
			go func() { _, _ = io.Copy(inside, outside); _ = inside.Close() }()
			_, _ = io.Copy(outside, inside)
		}()
	}
}
