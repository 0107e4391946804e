package lvm

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/size"
)

func TestOnlyAWholeDumpIsBelieved(t *testing.T) {
	const dump = `<superblock data_block_size="256"><device dev_id="3">` +
		`<range_mapping origin_begin="16" data_begin="0" length="8"/><single_mapping origin_block="2" data_block="9"/></device></superblock>`
	m := blocks.NewMap(size.GiB)
	require.NoError(t, readMappings(strings.NewReader(dump), m))
	require.Equal(t, 9*128*size.KiB, m.DataBytes())
	for length := range len(dump) {
		require.Error(t, readMappings(strings.NewReader(dump[:length]), m), dump[:length])
	}
	for _, wrong := range [][2]string{{"device", "other"}, {"origin_block", "block"}, {`"8"`, `"-8"`}, {`"256"`, `"0"`}} {
		require.Error(t, readMappings(strings.NewReader(strings.ReplaceAll(dump, wrong[0], wrong[1])), m), wrong)
	}
}
