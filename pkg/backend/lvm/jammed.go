package lvm

import (
	"context"
	"encoding/xml"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"strings"
)

// lvcreate queues a thin snapshot in LVM's metadata, tells the kernel, and then closes the
// transaction. If it dies before that last step, every later change repeats the message, and fails.
var jammed = regexp.MustCompile(`already contain thin device with device_id (\d+)`)

// unjam deletes the half-made device that a failure names, so that LVM can make it again. The caller holds p.turn.
func (p *Pool) unjam(ctx context.Context, failure error) (worthRetrying bool) {
	match := jammed.FindStringSubmatch(failure.Error())
	if match == nil {
		return false
	}
	id := match[1]
	if err := p.deleteHalfMade(ctx, id); err != nil {
		slog.WarnContext(ctx, "a thin pool is jammed: see docs/recovery.md", "pool", p.fullName(p.config.ThinPool), "id", id, "reason", err)
		return false
	}
	slog.InfoContext(ctx, "removed a thin device that a killed lvcreate left", "pool", p.fullName(p.config.ThinPool), "id", id)
	return true
}

// deleteHalfMade deletes a thin device only if it is one of our drafts, and so new that nothing can have written to it.
func (p *Pool) deleteHalfMade(ctx context.Context, id string) error {
	if err := p.checkIsDraft(ctx, id); err != nil {
		return err
	}
	// After a reboot, the failed command has left the pool inactive.
	if err := p.command("lvchange", "--activate", "y", p.fullName(p.config.ThinPool)).Run(ctx); err != nil {
		return err
	}
	if err := p.checkInOpenTransaction(ctx, id); err != nil {
		return err
	}
	return p.tellThinPool("delete " + id)
}

func (p *Pool) checkIsDraft(ctx context.Context, id string) error {
	selection := fmt.Sprintf("pool_lv=%q && thin_id=%s", p.config.ThinPool, id)
	output, err := query(ctx, reportTimeout, func() {}, p.group.Devices, "lvs", "--reportformat", "basic", "--noheadings", "-o", "lv_name", "--select", selection, p.config.Group)
	if err != nil {
		return err
	}
	name := strings.TrimSpace(string(output))
	if _, isDraft := keyAfter(draftPrefix, name); !isDraft || !p.inventory.has(name) {
		return fmt.Errorf("the device belongs to %q, which is not our draft", name)
	}
	return nil
}

func (p *Pool) checkInOpenTransaction(ctx context.Context, id string) error {
	var metadata struct {
		Transaction string `xml:"transaction,attr"`
		Device      struct {
			Transaction string `xml:"transaction,attr"`
		} `xml:"device"`
	}
	err := p.dumpThin(ctx, id, func(dump io.Reader) error {
		text, err := io.ReadAll(dump)
		if err != nil {
			return err
		}
		return xml.Unmarshal(text, &metadata)
	}, "--skip-mappings")
	if made := metadata.Device.Transaction; err == nil && (made == "" || made != metadata.Transaction) {
		return fmt.Errorf("the device is from transaction %q and the pool is in %q, so it may hold data", made, metadata.Transaction)
	}
	return err
}
