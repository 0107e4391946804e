# docs/install.md explains these values.

image:
  # No image is published: build one with `make image` and push it to your registry.
  repository: headroom
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
sidecarImages:
  provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
  resizer: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
  snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1
  registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.18.1

# The pools of every node that is in no group. The settings are those of docs/pools.md.
pools:
  - name: default
    type: loop
    dir: /var/lib/headroom

# A node whose label groupLabel has a group's name as its value gets that group's pools instead.
groupLabel: headroom-csi.io/group
groups: []
#  - name: nvme
#    pools:
#      - {name: default, type: lvm, vg: nvme}

storageClasses:
  - name: headroom
    # pool: default
    # fsType: ext4
    # default: false
    # reclaimPolicy: Delete
    # volumeBindingMode: WaitForFirstConsumer
    # mountOptions: []
    # allowedTopologies: []
    # annotations: {}

# Publishes each node's free space for the scheduler. Cluster Autoscaler may need it off.
storageCapacity: true

# auto runs the snapshotter if the cluster has the snapshot CRDs; or true, or false.
snapshots: auto
# These are made only where the CRDs are.
snapshotClasses:
  - name: headroom
    # default: false
    # deletionPolicy: Delete
    # labels: {}
# The longest that a snapshot may hold a volume's writes, in a loop pool without reflinks.
freezeLimit: 10s

# one-step, or two-phase to leave the filesystem to kubelet.
expansion: one-step
logLevel: info

node:
  # As kubelet itself names it: not a symbolic link to it.
  kubeletDir: /var/lib/kubelet
  priorityClassName: system-node-critical
  podLabels: {}
  podAnnotations: {}
  # Empty means a rolling update of a tenth of the nodes at a time.
  updateStrategy: {}
  # Fields to change in the probes, such as {failureThreshold: 20}.
  startupProbe: {}
  livenessProbe: {}
  affinity: {}
  nodeSelector: {}
  tolerations:
    - operator: Exists
  # No memory limit: e2fsck needs memory in proportion to the volume.
  resources:
    requests: {cpu: 10m, memory: 48Mi}

controller:
  replicas: 2
  # Null leaves the choice to the platform, as OpenShift wants.
  runAsUser: 65532
  priorityClassName: system-cluster-critical
  # Lets a drain take one replica at a time.
  podDisruptionBudget: true
  podLabels: {}
  podAnnotations: {}
  updateStrategy: {}
  startupProbe: {}
  livenessProbe: {}
  # The replicas prefer different nodes, unless this has a podAntiAffinity.
  affinity: {}
  nodeSelector: {}
  tolerations: []
  # The memory of this and of the sidecars grows with the volumes. docs/performance.md has it for 10,000.
  resources:
    requests: {cpu: 10m, memory: 64Mi}

sidecarResources:
  requests: {cpu: 5m, memory: 48Mi}

# Lets the node pods use OpenShift's privileged security context constraint.
openShift: false

monitoring:
  # These two need the Prometheus operator. It selects them by labels.
  podMonitor: false
  alerts: false
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
