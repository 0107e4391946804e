package lvm

import (
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/sys"
)

func (p *Pool) thinPoolUUID() string { return p.mapperUUID(p.id) + "-tpool" }

func (p *Pool) tellThinPool(message string) error {
	_, err := askMapper(question{command: unix.DM_TARGET_MSG, uuid: p.thinPoolUUID(), message: message})
	return err
}

// releaseMetadata gives up the thin pool's one snapshot of its own metadata.
func (p *Pool) releaseMetadata() error { return p.tellThinPool("release_metadata_snap") }

// dumpThin lets read have what the thin pool's metadata holds on one of its devices.
func (p *Pool) dumpThin(ctx context.Context, id string, read func(io.Reader) error, options ...string) error {
	var major, minor int
	pool, poolErr := tableOf(p.thinPoolUUID())
	_, tableErr := fmt.Sscanf(pool, "%d:%d", &major, &minor)
	metadata, deviceErr := sys.DeviceNamed(fmt.Sprint("dm-", minor))
	if err := errors.Join(poolErr, tableErr, deviceErr); err != nil {
		return err
	}

	p.dumping.Lock()
	defer p.dumping.Unlock()
	if err := p.tellThinPool("reserve_metadata_snap"); err != nil {
		return err
	}
	dump := sys.Command{Name: "thin_dump", Args: append(options, "--metadata-snap", "--dev-id", id, metadata.Path)}
	return errors.Join(dump.Stream(ctx, read), p.releaseMetadata())
}

// markUnmapped marks the blocks that the thin pool never gave to an active volume.
func (p *Pool) markUnmapped(ctx context.Context, volume logicalVolume, into *blocks.Map) error {
	var poolNumber, id string
	thin, err := tableOf(p.mapperUUID(volume.UUID))
	if err == nil {
		_, err = fmt.Sscan(thin, &poolNumber, &id)
	}
	if err != nil {
		return err
	}
	return p.dumpThin(ctx, id, func(dump io.Reader) error { return readMappings(dump, into) })
}

// readMappings reads what thin_dump prints of one device, which can be larger than memory.
func readMappings(dump io.Reader, into *blocks.Map) error {
	into.Mark(0, into.Size(), blocks.Hole)
	var (
		chunk, devices int64
		bad            error
	)
	for decoder := xml.NewDecoder(dump); bad == nil; {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) && devices == 1 && chunk > 0 {
			return nil
		}
		if err != nil {
			return fmt.Errorf("thin_dump does not describe exactly one device: %w", err)
		}
		element, _ := token.(xml.StartElement)
		number := func(name string) int64 {
			var text string
			for _, attribute := range element.Attr {
				if attribute.Name.Local == name {
					text = attribute.Value
				}
			}
			value, err := strconv.ParseUint(text, 10, 40)
			bad = errors.Join(bad, err)
			return int64(value)
		}
		switch element.Name.Local {
		case "superblock":
			chunk = number("data_block_size") * 512
		case "device":
			devices++
		case "single_mapping":
			into.Mark(number("origin_block")*chunk, chunk, blocks.Data)
		case "range_mapping":
			into.Mark(number("origin_begin")*chunk, number("length")*chunk, blocks.Data)
		}
	}
	return bad
}
