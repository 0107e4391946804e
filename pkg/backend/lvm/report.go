package lvm

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/headroom-csi/headroom/pkg/backend"
)

// The marks on our logical volumes. See docs/format.md.
const (
	volumePrefix  = "hr-"
	draftPrefix   = "hr-new-"
	deletedPrefix = "hr-wipe-"
	tagPrefix     = "headroom-csi.io/"
)

// reportArgs asks for one group, its devices and its logical volumes in one command.
var reportArgs = []string{
	"--reportformat", "json", "--units", "b", "--nosuffix", "--binary",
	"--configreport", "vg", "-o", "vg_uuid,vg_extent_size,vg_size,vg_free,vg_missing_pv_count,vg_mda_free",
	"--configreport", "pv", "-o", "pv_name",
	"--configreport", "lv", "-o", "lv_name,lv_uuid,lv_size,lv_tags,pool_lv,lv_layout,origin,origin_size",
	"--configreport", "seg", "-o", "lv_uuid,zero,chunk_size",
	"--configreport", "pvseg", "-o", "pvseg_start",
}

type report struct {
	Groups []struct {
		UUID         string `json:"vg_uuid"`
		ExtentSize   int64  `json:"vg_extent_size,string"`
		Size         int64  `json:"vg_size,string"`
		Free         int64  `json:"vg_free,string"`
		MetadataFree int64  `json:"vg_mda_free,string"`
		Missing      int    `json:"vg_missing_pv_count,string"`
	} `json:"vg"`
	Volumes  []logicalVolume `json:"lv"`
	Segments []struct {
		UUID      string `json:"lv_uuid"`
		Zero      string `json:"zero"`
		ChunkSize string `json:"chunk_size"`
	} `json:"seg"`
	// readFrom are the devices that lvm was shown.
	readFrom []string
}

type logicalVolume struct {
	Name     string `json:"lv_name"`
	UUID     string `json:"lv_uuid"`
	Size     int64  `json:"lv_size,string"`
	Tags     string `json:"lv_tags"`
	ThinPool string `json:"pool_lv"`
	Layout   string `json:"lv_layout"`
	// Origin is the volume that a thick snapshot leans on. Size is then that of its store of old blocks.
	Origin     string `json:"origin"`
	OriginSize string `json:"origin_size"`
}

// isThin goes by the layout, because a cached volume also names a pool.
func (v logicalVolume) isThin() bool { return strings.HasPrefix(v.Layout, "thin,sparse") }

// servedSize returns the size of the logical volume's device.
func (v logicalVolume) servedSize() int64 {
	if bytes, err := strconv.ParseInt(v.OriginSize, 10, 64); err == nil && v.Origin != "" {
		return bytes
	}
	return v.Size
}

func parseReport(output []byte) (report, error) {
	var parsed struct {
		Reports []report `json:"report"`
	}
	if err := json.Unmarshal(output, &parsed); err != nil {
		return report{}, fmt.Errorf("read LVM's report: %w", err)
	}
	if len(parsed.Reports) != 1 || len(parsed.Reports[0].Groups) != 1 || parsed.Reports[0].Groups[0].ExtentSize <= 0 {
		return report{}, errors.New("LVM's report does not describe exactly one volume group")
	}
	return parsed.Reports[0], nil
}

func plainUUID(uuid string) string { return strings.ReplaceAll(uuid, "-", "") }

// A tag allows few characters, so text is URL-encoded, with # standing for %.
var (
	toTag   = strings.NewReplacer("%2F", "/", "%", "#", "~", "#7E")
	fromTag = strings.NewReplacer("#", "%")
)

func encodeTag(name, value string) string {
	return tagPrefix + name + "=" + toTag.Replace(url.QueryEscape(value))
}

func encodeTags(record backend.Record) []string {
	number := func(value int64) string { return strings.TrimLeft(strconv.FormatInt(value, 10), "0") }
	var tags []string
	for _, tag := range [][2]string{
		{"format", strconv.Itoa(record.Format)}, {"content", record.Content}, {"name", record.Name}, {"claim", record.Claim},
		{"role", string(record.Role)}, {"source", record.Source}, {"granule", number(record.Granule)}, {"taken", number(record.Taken)},
	} {
		if tag[1] != "" {
			tags = append(tags, encodeTag(tag[0], tag[1]))
		}
	}
	return tags
}

// decodeTags returns the record in a comma-separated list of tags, and whether any tag is ours.
func decodeTags(tags string) (record backend.Record, ours bool) {
	for tag := range strings.SplitSeq(tags, ",") {
		setting, ok := strings.CutPrefix(tag, tagPrefix)
		if !ok {
			continue
		}
		ours = true
		name, encoded, _ := strings.Cut(setting, "=")
		// What does not decode stays empty, which Record.Check reports if it matters.
		value, _ := url.QueryUnescape(fromTag.Replace(encoded))
		switch name {
		case "format":
			record.Format, _ = strconv.Atoi(value)
		case "content":
			record.Content = value
		case "name":
			record.Name = value
		case "claim":
			record.Claim = value
		case "role":
			record.Role = backend.Role(value)
		case "source":
			record.Source = value
		case "granule":
			record.Granule, _ = strconv.ParseInt(value, 10, 64)
		case "taken":
			record.Taken, _ = strconv.ParseInt(value, 10, 64)
		}
	}
	return record, ours
}
