package lvm

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/headroom-csi/headroom/pkg/errs"
	"github.com/headroom-csi/headroom/pkg/sys"
)

const mapperControl = "/dev/mapper/control"

// mapping is what the kernel says about an active logical volume. Asking takes
// microseconds, where asking lvm takes a process.
type mapping struct {
	device sys.Device
	uuid   string
	opens  int32
	// empty means that an lvm command died before it gave the device a table.
	empty bool
	// unsettled means that an lvm command died between loading a table and resuming it.
	unsettled bool
	readOnly  bool
	// status is the first target's status line.
	status string
}

type mapperRequest struct {
	header unix.DmIoctl
	// data is a unix.DmTargetSpec and its text, or a sector and a message.
	data [unix.SizeofDmTargetSpec + 512]byte
}

// question is one ioctl on a mapping, which is named by uuid or else by name.
type question struct {
	command             uintptr
	flags               uint32
	uuid, name, message string
}

// askMapper returns no device for an inactive volume.
func askMapper(q question) (mapping, error) {
	control, err := os.OpenFile(mapperControl, os.O_RDWR, 0)
	if err != nil {
		return mapping{}, err
	}
	defer control.Close()
	var request mapperRequest
	request.header = unix.DmIoctl{
		Version:    [3]uint32{unix.DM_VERSION_MAJOR},
		Data_size:  uint32(unsafe.Sizeof(request)),
		Data_start: uint32(unsafe.Offsetof(request.data)),
		Flags:      unix.DM_NOFLUSH_FLAG | q.flags,
	}
	copy(request.header.Uuid[:unix.DM_UUID_LEN-1], q.uuid)
	copy(request.header.Name[:unix.DM_NAME_LEN-1], q.name)
	copy(request.data[8:], q.message)
	if err := sys.Ioctl(control, q.command, &request); errors.Is(err, unix.ENXIO) {
		return mapping{}, nil
	} else if err != nil {
		return mapping{}, fmt.Errorf("ask the device mapper: %w", err)
	}
	if q.command == unix.DM_GET_TARGET_VERSION {
		return mapping{}, nil
	}
	device, err := sys.DeviceNamed(fmt.Sprintf("dm-%d", unix.Minor(request.header.Dev)))
	flags := request.header.Flags
	return mapping{
		device:    device,
		uuid:      unix.ByteSliceToString(request.header.Uuid[:]),
		opens:     request.header.Open_count,
		readOnly:  flags&unix.DM_READONLY_FLAG != 0,
		empty:     flags&unix.DM_ACTIVE_PRESENT_FLAG == 0,
		unsettled: flags&(unix.DM_SUSPEND_FLAG|unix.DM_INACTIVE_PRESENT_FLAG) != 0,
		status:    unix.ByteSliceToString(request.data[unix.SizeofDmTargetSpec:]),
	}, err
}

// loadTarget asks for the version of a target, which makes the host load its module. lvm would need a modprobe of its own.
func loadTarget(name string) error {
	if _, err := askMapper(question{command: unix.DM_GET_TARGET_VERSION, name: name}); err != nil {
		return errs.Precondition.Errorf("the kernel has no device-mapper target %s (%w): run `modprobe dm-%[1]s` on the node", name, err)
	}
	return nil
}

// tableOf returns the arguments of a mapping's first target.
func tableOf(uuid string) (string, error) {
	found, err := askMapper(question{command: unix.DM_TABLE_STATUS, flags: unix.DM_STATUS_TABLE_FLAG, uuid: uuid})
	return found.status, err
}

func (p *Pool) mapperUUID(volumeUUID string) string {
	return "LVM-" + p.groupUUID + plainUUID(volumeUUID)
}

func (p *Pool) mappingOf(volume logicalVolume) (mapping, error) {
	return askMapper(question{command: unix.DM_DEV_STATUS, uuid: p.mapperUUID(volume.UUID)})
}

func mapperName(group, name string) string {
	return strings.ReplaceAll(group, "-", "--") + "-" + strings.ReplaceAll(name, "-", "--")
}

// uuidOf returns the UUID of an active logical volume.
func (p *Pool) uuidOf(name string) (string, error) {
	found, err := askMapper(question{command: unix.DM_DEV_STATUS, name: mapperName(p.config.Group, name)})
	uuid, ok := strings.CutPrefix(found.uuid, p.mapperUUID(""))
	if err == nil && !ok {
		err = fmt.Errorf("%s is not active: allow it in activation/volume_list of lvm.conf", p.fullName(name))
	}
	return uuid, err
}

// thinFullAt is the percentage of a thin pool's data or metadata at which it makes no new promises.
const thinFullAt = 90

// readThinStatus returns the share of a thin pool's data that is used, and why it must promise no more, if so.
// Data counts against it only with overcommit; without that, every promised block has a place.
func readThinStatus(status string, overcommitted bool) (full float64, shortage string) {
	var transaction, metadata, metadataTotal, data, dataTotal int64
	var heldRoot, mode string
	_, err := fmt.Sscanf(status, "%d %d/%d %d/%d %s %s", &transaction, &metadata, &metadataTotal, &data, &dataTotal, &heldRoot, &mode)
	switch {
	case err != nil || metadataTotal <= 0 || dataTotal <= 0:
		return 1, fmt.Sprintf("the thin pool has failed (%q): repair it with lvconvert --repair", status)
	case metadata*100 >= metadataTotal*thinFullAt:
		shortage = fmt.Sprintf("the thin pool's metadata is %d%% full: extend it with lvextend --poolmetadatasize", metadata*100/metadataTotal)
	case mode == "out_of_data_space" || overcommitted && data*100 >= dataTotal*thinFullAt:
		shortage = fmt.Sprintf("the thin pool's data is %d%% full: extend it with lvextend", data*100/dataTotal)
	case mode != "rw":
		shortage = "the thin pool is read-only: extend its metadata, or repair it with lvconvert --repair"
	}
	return float64(data) / float64(dataTotal), shortage
}
