---
# Source: headroom/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    # The node pods mount filesystems.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
    pod-security.kubernetes.io/audit: privileged
  annotations:
    # A namespace takes a while to go, and nothing can be installed in it meanwhile.
    helm.sh/resource-policy: keep

---
# Source: headroom/templates/quota.yaml
# It limits nothing. GKE admits these priority classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: headroom-critical-pods
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: driver
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-cluster-critical","system-node-critical"]}

---
# Source: headroom/templates/controller.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headroom-controller
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: headroom
      app.kubernetes.io/component: controller
---
# Source: headroom/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: headroom-controller
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
---
# Source: headroom/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: headroom-node
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: node
---
# Source: headroom/templates/storageclasses.yaml
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "headroom"
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: driver
provisioner: headroom-csi.io
allowVolumeExpansion: true
reclaimPolicy: Delete
volumeBindingMode: WaitForFirstConsumer
parameters:
  pool: "default"
  csi.storage.k8s.io/fstype: ext4

---
# Source: headroom/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headroom-controller
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
---
# Source: headroom/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: headroom-controller
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: headroom-controller}
subjects:
  - {kind: ServiceAccount, name: headroom-controller, namespace: headroom-system}

---
# Source: headroom/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: headroom-node
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: node
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [headroom-controller-certificate], verbs: [get]}
---
# Source: headroom/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: headroom-controller
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
rules:
  # The key and its certificate. RBAC cannot limit "create" to a name.
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [headroom-controller-key], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [headroom-controller-certificate], verbs: [get, update]}
  # The sidecars' leader election, and published capacity, which the StatefulSet owns.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
# Source: headroom/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: headroom-controller
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: headroom-controller}
subjects:
  - {kind: ServiceAccount, name: headroom-controller, namespace: headroom-system}
---
# Source: headroom/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: headroom-node
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: headroom-node}
subjects:
  - {kind: ServiceAccount, name: headroom-node, namespace: headroom-system}
---
# Source: headroom/templates/controller.yaml
apiVersion: v1
kind: Service
metadata:
  name: headroom-controller
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
  ports:
    - {name: link, port: 9810}
---
# Source: headroom/templates/controller.yaml
# Every node dials each replica. A pod's own address would change at a restart, and stay in DNS caches.
apiVersion: v1
kind: Service
metadata:
  name: headroom-controller-0
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
spec:
  # A replica is ready only after the nodes have reached it.
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: headroom-controller-0
  ports:
    - {name: link, port: 9810}
---
# Source: headroom/templates/controller.yaml
# Every node dials each replica. A pod's own address would change at a restart, and stay in DNS caches.
apiVersion: v1
kind: Service
metadata:
  name: headroom-controller-1
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
spec:
  # A replica is ready only after the nodes have reached it.
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: headroom-controller-1
  ports:
    - {name: link, port: 9810}
---
# Source: headroom/templates/node.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: headroom-node
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: headroom
      app.kubernetes.io/component: node
      app.kubernetes.io/instance: headroom-node
  updateStrategy: {"rollingUpdate":{"maxUnavailable":"10%"}}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"node","app.kubernetes.io/instance":"headroom-node","app.kubernetes.io/name":"headroom"}
      annotations: {"kubectl.kubernetes.io/default-container":"headroom"}
    spec:
      serviceAccountName: headroom-node
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"operator":"Exists"}]
      priorityClassName: "system-node-critical"
      containers:
        - name: headroom
          image: "headroom:latest"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe: {"failureThreshold":600,"httpGet":{"path":"/healthz","port":"http"},"periodSeconds":1,"timeoutSeconds":30}
          # A restart helps only a driver that is stuck for good, and harms one on a node that is merely busy.
          livenessProbe: {"failureThreshold":10,"httpGet":{"path":"/healthz","port":"http"},"periodSeconds":30,"timeoutSeconds":30}
          args:
            - node
            - --namespace=headroom-system
            - --node-id=$(NODE_NAME)
            - --endpoint=unix:///csi/csi.sock
            - "--state-dir=/var/lib/kubelet/plugins/headroom-csi.io/state"
            - "--kubelet-dir=/var/lib/kubelet"
            - --expansion=one-step
            - --freeze-limit=10s
            - --log-level=info
            - --controller=headroom-controller-0.headroom-system.svc:9810
            - --controller=headroom-controller-1.headroom-system.svc:9810
            - "--pool=dir=/var/lib/headroom,name=default,type=loop"
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: http, containerPort: 9809}
          resources: {"requests":{"cpu":"10m","memory":"48Mi"}}
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: plugins, mountPath: "/var/lib/kubelet/plugins", mountPropagation: Bidirectional}
            - {name: pods, mountPath: "/var/lib/kubelet/pods", mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            # Before containerd 2.0.3, even a privileged container's own /sys is read-only.
            - {name: sys, mountPath: /sys}
            # Kubelet's socket there shows where kubelet takes its root directory to be.
            - {name: pod-resources, mountPath: "/var/lib/kubelet/pod-resources", readOnly: true}
            - {name: token, mountPath: /run/headroom, readOnly: true}
            - {name: pool-0, mountPath: "/var/lib/headroom", mountPropagation: HostToContainer}
        # It lets applications go on if the driver dies, or cannot start again, while it holds their writes.
        - name: watchdog
          image: "headroom:latest"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - watchdog
            - "--state-dir=/var/lib/kubelet/plugins/headroom-csi.io/state"
            - "--pool=dir=/var/lib/headroom,name=default,type=loop"
          resources: {"requests":{"cpu":"5m","memory":"48Mi"}}
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - {name: plugins, mountPath: "/var/lib/kubelet/plugins", mountPropagation: HostToContainer}
        - name: registrar
          image: "registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.18.1"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"requests":{"cpu":"5m","memory":"48Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - --csi-address=/csi/csi.sock
            # It exits if the driver takes longer to answer, and a booting node is slow.
            - --timeout=30s
            - "--kubelet-registration-path=/var/lib/kubelet/plugins/headroom-csi.io/csi.sock"
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: registration, mountPath: /registration}
      # Under SELinux, only this type may reach a privileged container's socket.
      securityContext:
        seLinuxOptions: {type: spc_t}
      volumes:
        - {name: socket, hostPath: {path: "/var/lib/kubelet/plugins/headroom-csi.io", type: DirectoryOrCreate}}
        - {name: plugins, hostPath: {path: "/var/lib/kubelet/plugins", type: Directory}}
        - {name: pods, hostPath: {path: "/var/lib/kubelet/pods", type: Directory}}
        - {name: registration, hostPath: {path: "/var/lib/kubelet/plugins_registry", type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: pod-resources, hostPath: {path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: headroom-csi.io, expirationSeconds: 3600}
        - {name: pool-0, hostPath: {path: "/var/lib/headroom", type: DirectoryOrCreate}}

---
# Source: headroom/templates/controller.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headroom-controller
  namespace: headroom-system
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: controller
spec:
  serviceName: headroom-controller
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: headroom
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"controller","app.kubernetes.io/name":"headroom"}
      annotations: {"kubectl.kubernetes.io/default-container":"headroom"}
    spec:
      serviceAccountName: headroom-controller
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: []
      priorityClassName: "system-cluster-critical"
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: headroom
                    app.kubernetes.io/component: controller
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: headroom
          image: "headroom:latest"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          startupProbe: {"failureThreshold":600,"httpGet":{"path":"/readyz","port":"http"},"periodSeconds":1,"timeoutSeconds":30}
          # A restart helps only a driver that is stuck for good, and harms one on a node that is merely busy.
          livenessProbe: {"failureThreshold":10,"httpGet":{"path":"/healthz","port":"http"},"periodSeconds":30,"timeoutSeconds":30}
          args:
            - controller
            - --namespace=headroom-system
            - --log-level=info
          ports:
            - {name: http, containerPort: 9809}
            - {name: link, containerPort: 9810}
          env:
            # Most of its heap is caches, which change little.
            - {name: GOGC, value: "50"}
          resources: {"requests":{"cpu":"10m","memory":"64Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: provisioner
          image: "registry.k8s.io/sig-storage/csi-provisioner:v6.4.1"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"requests":{"cpu":"5m","memory":"48Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            # A sidecar exits if it cannot renew its lease in time, and a busy node is slow.
            - --leader-election-renew-deadline=25s
            - --leader-election-lease-duration=30s
            - --feature-gates=ReleaseLeaderElectionOnExit=true
            - --timeout=60s
            # The defaults are 5 requests a second, and five minutes until a refused call is repeated.
            - --kube-api-qps=300
            - --kube-api-burst=600
            - --retry-interval-start=250ms
            - --retry-interval-max=15s
            - --strict-topology
            - --extra-create-metadata
            - --enable-capacity
            - --capacity-poll-interval=15s
            - --capacity-threads=4
            - --kube-api-capacity-qps=100
            - --kube-api-capacity-burst=200
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: resizer
          image: "registry.k8s.io/sig-storage/csi-resizer:v2.3.1"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"requests":{"cpu":"5m","memory":"48Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            # A sidecar exits if it cannot renew its lease in time, and a busy node is slow.
            - --leader-election-renew-deadline=25s
            - --leader-election-lease-duration=30s
            - --feature-gates=ReleaseLeaderElectionOnExit=true
            - --timeout=60s
            # The defaults are 5 requests a second, and five minutes until a refused call is repeated.
            - --kube-api-qps=300
            - --kube-api-burst=600
            - --retry-interval-start=250ms
            - --retry-interval-max=15s
            - --handle-volume-inuse-error=false
            - --workers=100
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: snapshotter
          image: "registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"requests":{"cpu":"5m","memory":"48Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --leader-election-retry-period=2s
            # A sidecar exits if it cannot renew its lease in time, and a busy node is slow.
            - --leader-election-renew-deadline=25s
            - --leader-election-lease-duration=30s
            - --feature-gates=ReleaseLeaderElectionOnExit=true
            - --timeout=60s
            # The defaults are 5 requests a second, and five minutes until a refused call is repeated.
            - --kube-api-qps=300
            - --kube-api-burst=600
            - --retry-interval-start=250ms
            - --retry-interval-max=15s
            - --feature-gates=CSIVolumeGroupSnapshot=false
            - --extra-create-metadata
            - --worker-threads=50
          volumeMounts:
            - {name: socket, mountPath: /csi}
      volumes:
        - {name: socket, emptyDir: {}}

---
# Source: headroom/templates/csidriver.yaml
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: headroom-csi.io
  labels:
    app.kubernetes.io/name: headroom
    app.kubernetes.io/component: driver
spec:
  attachRequired: false
  podInfoOnMount: false
  storageCapacity: true
  fsGroupPolicy: File
  seLinuxMount: true
  volumeLifecycleModes: [Persistent]
