# What Kubernetes' external storage tests may expect of the driver: all that it claims.
StorageClass:
  FromExistingClassName: headroom
SnapshotClass:
  FromExistingClassName: headroom
DriverInfo:
  Name: headroom-csi.io
  # Without this, the tests of file I/O write nothing.
  MaxFileSize: 104857600
  # The least that xfs takes.
  SupportedSizeRange: {Min: 300Mi}
  SupportedFsType: {"": {}, ext4: {}, xfs: {}}
  SupportedMountOption: {noatime: {}, nodev: {}}
  TopologyKeys: [headroom-csi.io/node]
  Capabilities:
    persistence: true
    block: true
    exec: true
    fsGroup: true
    multipods: true
    singleNodeVolume: true
    readWriteOncePod: true
    topology: true
    capacity: true
    controllerExpansion: true
    nodeExpansion: true
    onlineExpansion: true
    offlineExpansion: true
    snapshotDataSource: true
    pvcDataSource: true
# An emulated node is slow.
Timeouts:
  PodStart: 10m
  PodStartShort: 10m
  PodDelete: 10m
  ClaimProvisionShort: 5m
  DataSourceProvision: 10m
