#!/busybox sh
# shellcheck shell=sh
# The guest's first process. Its root becomes the host's, read-only under a layer in memory.
set -e
for module in /*.ko; do /busybox insmod "$module"; done
/busybox mkdir -p /host /memory /new
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs tmpfs /memory
/busybox mkdir /memory/upper /memory/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work overlay /new
/busybox mkdir -p /new/lab
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,cache=mmap,msize=512000 shared /new/lab
export HEADROOM_LAB_INIT=1
exec /busybox switch_root /new /lab/init
