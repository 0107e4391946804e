package lvm

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const reportTimeout = 30 * time.Second

// command builds an lvm command that looks only at the given devices, or at
// all if there are none. One dead device elsewhere would hang it.
func command(devices []string, verb string, args ...string) sys.Command {
	// A metadata archive for each growth would fill /etc.
	config := "backup{backup=0 archive=0}"
	if len(devices) > 0 {
		var filter strings.Builder
		for _, device := range devices {
			filter.WriteString(strconv.Quote("a|^"+regexp.QuoteMeta(device)+"$|") + ",")
		}
		config += ` devices{hints="none" global_filter=[` + filter.String() + `"r|.*|"]}`
	}
	return sys.Command{Name: "lvm", Args: append([]string{verb, "--config", config}, args...)}
}

func (p *Pool) command(devices []string, verb string, args ...string) sys.Command {
	held := command(devices, verb, args...)
	held.Holds = p.running
	return held
}

func (p *Pool) readReport(ctx context.Context, devices []string) (report, error) {
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	output, err := p.command(devices, "fullreport", append(slices.Clone(reportArgs), p.config.Group)...).Output(ctx)
	if exit := (*sys.ExitError)(nil); errors.As(err, &exit) && strings.Contains(exit.Output, "not found") {
		return report{}, errs.Unavailable.Errorf("the volume group %q was not found: attach its disks, or make it with vgcreate", p.config.Group)
	}
	if err != nil {
		return report{}, errs.Unavailable.Errorf("%w", err)
	}
	return parseReport(output)
}

// reread replaces what we remember with what LVM says. The caller holds p.turn.
func (p *Pool) reread(ctx context.Context) error {
	found, err := p.readReport(ctx, p.devices)
	// The group has a device that we do not know: it was extended, or its disks were renamed.
	if err != nil || found.Groups[0].Missing > 0 {
		found, err = p.readReport(ctx, nil)
	}
	if err == nil {
		err = p.adopt(found)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.doubt = err
	return err
}

// change is one lvm command and its effect.
type change struct {
	verb string
	args []string
	// needs is the free space that the command takes from the group.
	needs int64
	// remember updates the inventory after the command worked.
	remember func(*inventory) error
	// done reports whether an inventory already shows the effect.
	done func(*inventory) bool
}

// apply runs a change. That is one command, unless it fails: then LVM is asked what really happened.
func (p *Pool) apply(ctx context.Context, c change) error {
	ctx = context.WithoutCancel(ctx)
	p.turn.Lock()
	defer p.turn.Unlock()
	for unjammed := false; ; {
		devices := p.devices
		err := p.command(devices, c.verb, c.args...).Run(ctx)
		if err == nil && c.remember != nil {
			p.mu.Lock()
			err = c.remember(&p.inventory)
			p.mu.Unlock()
		}
		if err == nil {
			return nil
		}
		if rereadErr := p.reread(ctx); rereadErr != nil {
			return fmt.Errorf("%w; and then %w", err, rereadErr)
		}
		// Only the holder of p.turn writes the inventory, so it may read it unlocked.
		switch {
		case c.done != nil && c.done(&p.inventory):
			return nil
		case !slices.Equal(devices, p.devices):
			continue
		case !unjammed && p.unjam(ctx, err):
			unjammed = true
			continue
		case p.config.ThinPool == "" && c.needs > p.inventory.free:
			return errs.NoSpace.Errorf("%w", err)
		}
		return err
	}
}

func (p *Pool) fullName(name string) string { return p.config.Group + "/" + name }

func bytesArg(bytes int64) string { return strconv.FormatInt(bytes, 10) + "b" }
