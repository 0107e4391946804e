# A loop pool, a thick LVM pool and a thin one, with a class for each. The test cluster is installed with these values.
pools:
  - {name: default, type: loop, dir: /var/lib/headroom}
  - {name: lvm, type: lvm, vg: data}
  - {name: thin, type: lvm, vg: thin, thinpool: pool}
storageClasses:
  - {name: headroom}
  - {name: headroom-lvm, pool: lvm}
  - {name: headroom-thin, pool: thin}
