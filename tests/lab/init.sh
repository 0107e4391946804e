#!/busybox sh
# shellcheck shell=sh
# A machine's first process. It starts the system on the disk ROOT_DISK, if the kernel was given one.
# Otherwise the root becomes the host's, read-only under a layer in memory.
set -e
for module in /*.ko; do /busybox insmod "$module" || [ "$?" = 19 ]; done # 19: not for this processor
/busybox mkdir -p /host /memory /new /dev
if [ -n "${ROOT_DISK:-}" ]; then
	/busybox mount -t devtmpfs devtmpfs /dev
	/busybox mount -t ext4 "$ROOT_DISK" /new
	exec /busybox switch_root /new /sbin/init
fi
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs tmpfs /memory
/busybox mkdir /memory/upper /memory/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work overlay /new
/busybox mkdir -p /new/lab
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,cache=mmap,msize=512000 shared /new/lab
export HEADROOM_LAB_INIT=1
exec /busybox switch_root /new /lab/init
