package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/pool"
	"github.com/headroom-csi/headroom/pkg/size"
	"github.com/headroom-csi/headroom/pkg/sys"
	"github.com/headroom-csi/headroom/pkg/volume"
)

// poolFlags say where a node's volumes are.
type poolFlags struct {
	stateDir string
	pools    []string
}

func (f *poolFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.pools, "pool", nil, "a pool; repeat for more:\n"+
		"name=default,type=loop,dir=DIR[,size=16Gi][,reserve=25%][,thin=true][,overcommit=2][,growth-reserve=10%]\n"+
		"name=fast,type=lvm,vg=GROUP[,thinpool=LV][,overcommit=2][,growth-reserve=10%]")
	flags.StringVar(&f.stateDir, "state-dir", "/var/lib/headroom-csi", "a directory on the root disk for notes about pools and mounts")
}

// storageFlags are the flags of every command that holds volumes.
type storageFlags struct {
	poolFlags
	endpoint, node, expansion string
	freezeLimit               time.Duration
	// checkNode is set in a cluster.
	checkNode func(context.Context) error
}

func (f *storageFlags) register(cmd *cobra.Command) {
	f.poolFlags.register(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.endpoint, "endpoint", "", "the CSI socket, as unix:///PATH/csi.sock")
	flags.StringVar(&f.node, "node-id", "", "this node's name")
	flags.DurationVar(&f.freezeLimit, "freeze-limit", 10*time.Second, "the longest that a snapshot may hold a volume's writes, in a loop pool without reflinks")
	flags.StringVar(&f.expansion, "expansion", "one-step", "one-step, or two-phase to leave the filesystem to NodeExpandVolume")
}

// storage is a node's volumes and how to serve them.
type storage struct {
	socket     string
	controller *driver.Controller
	node       *driver.Node
}

func (s storage) where() string { return fmt.Sprintf("node %q", s.node.Volumes.Node()) }

// open checks the flags and the host, and opens the pools. A loop pool's reserve defaults to the given one.
func (f *storageFlags) open(ctx context.Context, reserve size.Amount, patience time.Duration) (storage, error) {
	socket, err := driver.SocketPath(f.endpoint)
	if err != nil {
		return storage{}, fmt.Errorf("--endpoint: %w", err)
	}
	config := volume.Config{Node: strings.TrimSpace(f.node), StateDir: f.stateDir, Patience: patience, FreezeLimit: f.freezeLimit, CheckNode: f.checkNode, Open: pool.Open}
	if f.freezeLimit <= 0 {
		return storage{}, fmt.Errorf("--freeze-limit %s: give a time above zero, such as 10s", f.freezeLimit)
	}
	if config.Node == "" || len(config.Node) > 256 {
		return storage{}, errors.New("--node-id is required: give this node's name, in at most 256 bytes")
	}
	reach, ok := map[string]volume.Reach{"one-step": volume.DeviceAndFilesystem, "two-phase": volume.DeviceOnly}[strings.ToLower(strings.TrimSpace(f.expansion))]
	if !ok {
		return storage{}, fmt.Errorf("--expansion %q: use one-step or two-phase", f.expansion)
	}
	if config.Pools, err = pool.ParseSpecs(f.pools, reserve); err != nil {
		return storage{}, err
	}
	if err := volume.CheckHost(); err != nil {
		return storage{}, err
	}
	volumes, err := volume.Start(ctx, config)
	return storage{socket, &driver.Controller{Volumes: volumes, Reach: reach}, &driver.Node{Volumes: volumes}}, err
}

// announce logs the pools, and what this host keeps the driver from doing.
func (s storage) announce() {
	for _, state := range s.node.Volumes.Pools().States() {
		if state.Err != nil {
			slog.Warn("the pool is unavailable and will be retried", "pool", state.Spec.Name, "error", state.Err)
		} else if space, err := state.Pool.Space(); err == nil {
			slog.Info("opened pool", "pool", state.Spec.Name, "id", state.Pool.ID(), "total", space.Total, "free", space.Free)
		}
	}
	if !sys.HasCapability(unix.CAP_SYS_RESOURCE) {
		slog.Warn("without CAP_SYS_RESOURCE the kernel refuses to grow ext4; xfs and block volumes are not affected")
	}
}
