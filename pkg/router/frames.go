package router

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"io"
	"sync"

	"github.com/headroom-csi/headroom/pkg/blocks"
	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/errs"
)

// A transfer is a sequence of frames. The source sends a shape; the receiver makes room and answers with
// a go-ahead; the source sends what to expect, the pieces, and the end. A failure may come in place of any.
type frameKind uint32

const (
	shapeFrame frameKind = iota + 1
	goAheadFrame
	expectFrame
	dataFrame
	zerosFrame
	holeFrame
	endFrame
	failureFrame
)

// header comes before a frame's body. Sum covers both, and Number shows a frame that was lost or repeated.
type header struct {
	Kind          frameKind
	BodyBytes     uint32
	Number        uint64
	Start, Length int64
	Sum           uint32
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (h header) encode(body []byte) []byte {
	encoded, _ := binary.Append(nil, binary.BigEndian, h)
	covered := encoded[:len(encoded)-crc32.Size]
	return binary.BigEndian.AppendUint32(covered, crc32.Update(crc32.Checksum(covered, castagnoli), castagnoli, body))
}

// failure is an error on its way to the other node.
type failure struct {
	Kind    errs.Kind `json:"kind,omitempty"`
	Message string    `json:"message"`
}

// frames is one end of a transfer.
type frames struct {
	conn     io.ReadWriter
	mu       sync.Mutex
	sent     uint64
	received uint64
}

func lost(err error) error {
	return errs.Unavailable.Errorf("the transfer between the nodes was cut (%w): it starts again at the next call", err)
}

var errGarbled = errs.Unavailable.Errorf("the transfer between the nodes failed its checksum: it starts again at the next call")

func (f *frames) write(h header, body []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	h.BodyBytes, h.Number = uint32(len(body)), f.sent
	f.sent++
	for _, part := range [][]byte{h.encode(body), body} {
		if _, err := f.conn.Write(part); err != nil {
			return lost(err)
		}
	}
	return nil
}

func (f *frames) writeFailure(cause error) error {
	said := failure{Message: driver.OneLine(cause)}
	errors.As(cause, &said.Kind)
	body, _ := json.Marshal(said)
	return f.write(header{Kind: failureFrame}, body)
}

// read returns the next frame, whose body is in buffer, or the failure that the other end sent.
func (f *frames) read(buffer []byte) (h header, body []byte, err error) {
	encoded := make([]byte, binary.Size(h))
	if _, err := io.ReadFull(f.conn, encoded); err != nil {
		return h, nil, lost(err)
	}
	if _, err := binary.Decode(encoded, binary.BigEndian, &h); err != nil || int(h.BodyBytes) > len(buffer) {
		return h, nil, errGarbled
	}
	body = buffer[:h.BodyBytes]
	if _, err := io.ReadFull(f.conn, body); err != nil {
		return h, nil, lost(err)
	}
	if f.received++; h.Number != f.received-1 || string(h.encode(body)) != string(encoded) {
		return h, nil, errGarbled
	}
	if h.Kind != failureFrame {
		return h, body, nil
	}
	var said failure
	if err := json.Unmarshal(body, &said); err != nil || said.Kind == "" {
		return h, nil, errors.Join(errors.New(said.Message), err)
	}
	return h, nil, said.Kind.Errorf("%s", said.Message)
}

// Expect implements volume.Receiver.
func (f *frames) Expect(estimate blocks.Estimate) error {
	return f.write(header{Kind: expectFrame, Start: estimate.Written, Length: estimate.Read}, nil)
}

// Take implements volume.Receiver.
func (f *frames) Take(piece blocks.Piece) error {
	h := header{Kind: dataFrame, Start: piece.Start, Length: piece.Length}
	if piece.Hole {
		h.Kind = holeFrame
	} else if piece.Bytes == nil {
		h.Kind = zerosFrame
	}
	return f.write(h, piece.Bytes)
}
