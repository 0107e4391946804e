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

// reportSettings undo whatever the host's lvm.conf would change in a report.
const reportSettings = ` report{compact_output=0 compact_output_cols="" list_item_separator="," prefixes=0 columns_as_rows=0 buffered=1}` +
	` log{report_command_log=0 silent=0 verbose=0 command_names=0 indent=0 prefix=""}`

// settings make lvm look only at the given devices. One dead device elsewhere would hang it, and a tenant's could fool it.
// They are short, because LVM stores the command line of each change in the group's metadata.
func settings(devices []string) string {
	var filter strings.Builder
	for _, device := range devices {
		filter.WriteString(strconv.Quote("a|^"+regexp.QuoteMeta(device)+"$|") + ",")
	}
	// A metadata archive for each growth would fill /etc.
	return `backup{backup=0 archive=0} global{test=0} devices{hints="none" use_devicesfile=0 global_filter=[` + filter.String() + `"r|.|"]}`
}

func command(devices []string, verb string, args ...string) sys.Command {
	return sys.Command{Name: "lvm", Args: append([]string{verb, "--config", settings(devices)}, args...)}
}

// command builds a change to the pool's group. The caller holds p.turn.
func (p *Pool) command(verb string, args ...string) sys.Command {
	held := command(p.group.Devices, verb, args...)
	held.Holds = p.running
	return held
}

var errStalled = errors.New("lvm is waiting for a device that does not answer")

// query runs a command that only reads. A process that waits for a dead device cannot be killed, so
// after timeout it is left behind, with errStalled, and ended is called whenever it does end.
func query(ctx context.Context, timeout time.Duration, ended func(), devices []string, verb string, args ...string) ([]byte, error) {
	var (
		output []byte
		err    error
	)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, errStalled)
	defer cancel()
	done := make(chan struct{})
	go func() {
		output, err = sys.Command{Name: "lvm", Args: append([]string{verb, "--config", settings(devices) + reportSettings}, args...)}.Output(ctx)
		ended()
		close(done)
	}()
	select {
	case <-done:
		if ctx.Err() == nil {
			return output, err
		}
	case <-ctx.Done():
	}
	return nil, context.Cause(ctx)
}

func (p *Pool) readReport(ctx context.Context, devices []string) (report, error) {
	if !p.reporting.TryLock() {
		return report{}, errs.Unavailable.Errorf("%w: check %s", errStalled, strings.Join(devices, ", "))
	}
	output, err := query(ctx, reportTimeout, p.reporting.Unlock, devices, "fullreport", append(slices.Clone(reportArgs), p.config.Group)...)
	if err != nil {
		return report{}, errs.Unavailable.Errorf("cannot read the volume group %q on %s: %w", p.config.Group, strings.Join(devices, ", "), err)
	}
	found, err := parseReport(output)
	found.readFrom = devices
	return found, err
}

// reread replaces what we remember with what LVM says. The caller holds p.turn.
func (p *Pool) reread(ctx context.Context) error {
	found, err := p.findReport(ctx)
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
		devices := p.group.Devices
		err := p.command(c.verb, c.args...).Run(ctx)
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
		case !slices.Equal(devices, p.group.Devices):
			continue
		case !unjammed && p.unjam(ctx, err):
			unjammed = true
			continue
		case metadataTooLarge.MatchString(err.Error()):
			return errs.NoSpace.Errorf("%w: %s", errMetadataFull, p.metadataAdvice())
		case p.config.ThinPool == "" && c.needs > p.inventory.free:
			return errs.NoSpace.Errorf("%w", err)
		}
		return err
	}
}

func (p *Pool) fullName(name string) string { return p.config.Group + "/" + name }

func bytesArg(bytes int64) string { return strconv.FormatInt(bytes, 10) + "b" }
