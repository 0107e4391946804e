package router

import (
	"bytes"
	"context"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/volume"
)

type pieces []blocks.Piece

func (*pieces) Expect(blocks.Estimate) error { return nil }

func (p *pieces) Take(piece blocks.Piece) error {
	piece.Bytes = bytes.Clone(piece.Bytes)
	*p = append(*p, piece)
	return nil
}

func receiveAll(stream []byte) (got pieces, err error) {
	conn := struct {
		io.Reader
		io.Writer
	}{bytes.NewReader(stream), io.Discard}
	return got, receive(conn, func(origin volume.Origin) error { return origin.Send(context.Background(), &got) })
}

func TestNoDamagedTransferIsAccepted(t *testing.T) {
	record := func(sent pieces) (stream []byte, ends []int) {
		var wire bytes.Buffer
		f := &frames{conn: &wire}
		require.NoError(t, f.write(header{Kind: shapeFrame}, []byte(`{"size":100,"granule":1}`)))
		for _, piece := range sent {
			ends = append(ends, wire.Len())
			require.NoError(t, f.Take(piece))
		}
		require.NoError(t, f.write(header{Kind: endFrame}, nil))
		return wire.Bytes(), ends
	}
	sent := pieces{{Start: 95, Length: 5, Bytes: []byte("hello")}, {Length: 10, Hole: true}, {Start: 10, Length: 3}}
	stream, ends := record(sent)
	got, err := receiveAll(stream)
	require.NoError(t, err)
	require.Equal(t, sent, got)

	beyond, _ := record(pieces{{Start: 96, Length: 5, Bytes: []byte("hello")}})
	damaged := [][]byte{beyond, append(bytes.Clone(stream[:ends[0]]), stream[ends[1]:]...)}
	for i := range stream {
		flipped := bytes.Clone(stream)
		flipped[i] ^= 1 << (i % 8)
		damaged = append(damaged, stream[:i], flipped)
	}
	for _, stream := range damaged {
		_, err := receiveAll(stream)
		require.ErrorIs(t, err, errs.Unavailable)
	}
}

func TestATicketServesOneNodeOnce(t *testing.T) {
	w := newNetwork(t)
	issue := func() (string, func()) { return w.hub.issue(ticket{"a", func(context.Context, *watchedConn) {}}) }
	open := func(node, code string) error {
		_, err := w.uplink(node).connect(t.Context(), w.address, code)
		return err
	}
	used, _ := issue()
	require.NoError(t, open("a", used))
	anothers, _ := issue()
	revoked, revoke := issue()
	revoke()
	for _, err := range []error{open("a", used), open("b", anothers), open("a", revoked), open("a", "guessed")} {
		require.ErrorContains(t, err, "no such transfer is ordered")
	}
	require.Empty(t, w.hub.Nodes(), "a transfer is no link")
}
