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

// releaseMetadata gives up the thin pool's one snapshot of its own metadata.
func (p *Pool) releaseMetadata() error {
	_, err := askMapper(question{command: unix.DM_TARGET_MSG, uuid: p.thinPoolUUID(), message: "release_metadata_snap"})
	return err
}

// markUnmapped marks the blocks that the thin pool never gave to an active volume.
func (p *Pool) markUnmapped(ctx context.Context, volume logicalVolume, into *blocks.Map) error {
	pool, poolErr := askMapper(question{command: unix.DM_TABLE_STATUS, flags: unix.DM_STATUS_TABLE_FLAG, uuid: p.thinPoolUUID()})
	thin, thinErr := askMapper(question{command: unix.DM_TABLE_STATUS, flags: unix.DM_STATUS_TABLE_FLAG, uuid: p.mapperUUID(volume.UUID)})
	var (
		major, minor   int
		poolNumber, id string
	)
	_, metadataErr := fmt.Sscanf(pool.status, "%d:%d", &major, &minor)
	_, idErr := fmt.Sscan(thin.status, &poolNumber, &id)
	metadata, deviceErr := sys.DeviceNamed(fmt.Sprint("dm-", minor))
	if err := errors.Join(poolErr, thinErr, metadataErr, idErr, deviceErr); err != nil {
		return err
	}

	p.dumping.Lock()
	defer p.dumping.Unlock()
	if _, err := askMapper(question{command: unix.DM_TARGET_MSG, uuid: p.thinPoolUUID(), message: "reserve_metadata_snap"}); err != nil {
		return err
	}
	dump := sys.Command{Name: "thin_dump", Args: []string{"--metadata-snap", "--dev-id", id, metadata.Path}}
	return errors.Join(dump.Stream(ctx, func(output io.Reader) error { return readMappings(output, into) }), p.releaseMetadata())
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
