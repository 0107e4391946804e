package sys

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Writes is what the kernel has counted of the changes to a device.
type Writes struct {
	// Sectors have been written, zeroed or discarded. InFlight requests are not among them yet.
	Sectors, InFlight int64
}

// Writes fails if the kernel does not count.
func (d Device) Writes() (writes Writes, err error) {
	// In this order, a request that ends meanwhile is in one figure or both.
	inFlight, inFlightErr := d.Attribute("inflight")
	stat, statErr := d.Attribute("stat")
	counting, err := d.Attribute("queue/iostats")
	if err := errors.Join(inFlightErr, statErr, err); err != nil {
		return writes, err
	}
	const sectorsWritten, sectorsDiscarded = 6, 13
	fields := strings.Fields(stat)
	if len(fields) <= sectorsDiscarded || counting != "1" && !d.countsARead(fields[0]) {
		return writes, fmt.Errorf("the kernel does not count the writes to %s: set its queue/iostats to 1", d.Path)
	}
	var reads, written, discarded int64
	_, err = fmt.Sscan(inFlight+" "+fields[sectorsWritten]+" "+fields[sectorsDiscarded], &reads, &writes.InFlight, &written, &discarded)
	writes.Sectors = written + discarded
	return writes, err
}

// countsARead tries it, because before Linux 6.5 the device mapper counts although it says that it does not.
func (d Device) countsARead(readsBefore string) bool {
	file, err := os.OpenFile(d.Path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return false
	}
	_, readErr := file.Read(page)
	stat, statErr := d.Attribute("stat")
	reads, _, _ := strings.Cut(stat, " ")
	return errors.Join(readErr, statErr, unix.Munmap(page)) == nil && reads != readsBefore
}
