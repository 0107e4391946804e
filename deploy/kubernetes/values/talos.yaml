# For Talos. Untested: no test runs on Talos.
# Give the pool a user volume named "headroom", which Talos mounts here, so that resetting the system disk keeps it.
# An LVM pool may need dm_thin_pool or dm_snapshot in machine.kernel.modules.
pools:
  - {name: default, type: loop, dir: /var/mnt/headroom, reserve: 1Gi}
