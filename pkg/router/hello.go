// Package router carries CSI from the controller to the node that holds the disk.
//
// A node dials every controller replica over TLS and says who it is. Then the
// roles turn round: the node serves gRPC on that connection, and the controller calls it.
package router

import (
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// protocol changes only when old and new cannot talk. A release then speaks both
// for as long as its neighbour may be running. Adding fields or methods needs no change.
const protocol = 1

const (
	handshakeTimeout = 30 * time.Second
	maxGreetingBytes = 16 << 10

	// A node pings when idle for pingEvery. A busy machine's kernel still acknowledges at once, so one that does
	// not for hostLimit is dead or cut off. A process that is merely slow has until silenceLimit.
	pingEvery    = 2 * time.Second
	hostLimit    = 10 * time.Second
	silenceLimit = 2 * time.Minute
)

// hello is the node's greeting.
type hello struct {
	Protocols []int  `json:"protocols"`
	Release   string `json:"release"`
	Node      string `json:"node"`
	Token     string `json:"token"`
	// Ticket is set on a connection that carries one transfer, and no calls.
	Ticket string `json:"ticket,omitempty"`
}

// welcome is the controller's answer.
type welcome struct {
	Protocol int    `json:"protocol,omitempty"`
	Refusal  string `json:"refusal,omitempty"`
}

func writeGreeting[T hello | welcome](conn io.Writer, greeting T) error {
	body, err := json.Marshal(greeting)
	if err != nil {
		return err
	}
	_, err = conn.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...))
	return err
}

// readGreeting reads no further than the greeting, since gRPC follows it.
func readGreeting[T hello | welcome](conn io.Reader) (greeting T, err error) {
	var length uint32
	if err := binary.Read(conn, binary.BigEndian, &length); err != nil {
		return greeting, err
	}
	if length > maxGreetingBytes {
		return greeting, fmt.Errorf("a greeting of %d bytes is above the limit of %d", length, maxGreetingBytes)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(conn, body); err != nil {
		return greeting, err
	}
	return greeting, json.Unmarshal(body, &greeting)
}

// watchedConn fails when its peer falls silent, and tells when it is closed.
type watchedConn struct {
	net.Conn
	silence time.Duration
	closed  chan struct{}
	once    sync.Once
}

func watch(conn net.Conn, silence time.Duration) *watchedConn {
	return &watchedConn{Conn: conn, silence: silence, closed: make(chan struct{})}
}

// watchHost has the kernel end a TLS connection whose other host stops acknowledging.
func watchHost(conn net.Conn) error {
	secured, _ := conn.(*tls.Conn)
	tcp, _ := secured.NetConn().(*net.TCPConn)
	raw, err := tcp.SyscallConn()
	if err != nil {
		return err
	}
	var optionErr error
	err = raw.Control(func(fd uintptr) {
		optionErr = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(hostLimit.Milliseconds()))
	})
	return errors.Join(err, optionErr, tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: 2 * pingEvery, Interval: pingEvery}))
}

func (c *watchedConn) Read(buffer []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(c.silence)); err != nil {
		return 0, err
	}
	return c.Conn.Read(buffer)
}

func (c *watchedConn) Close() error {
	c.once.Do(func() { close(c.closed) })
	return c.Conn.Close()
}
