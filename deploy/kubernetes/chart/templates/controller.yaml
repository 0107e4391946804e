{{- define "headroom.controllerSidecarArgs" -}}
- --csi-address=/csi/csi.sock
- --leader-election
- --leader-election-retry-period=2s
- --feature-gates=ReleaseLeaderElectionOnExit=true
- --timeout=60s
# The defaults are 5 requests a second, and five minutes until a refused call is repeated.
- --kube-api-qps=300
- --kube-api-burst=600
- --retry-interval-start=250ms
- --retry-interval-max=15s
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller" "controller") | nindent 2 }}
spec:
  # Each replica gets a name of its own, and every node dials each.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "headroom.labels" "controller" | nindent 4 }}
  ports:
    - {name: link, port: 9810}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller" "controller") | nindent 2 }}
spec:
  serviceName: headroom-controller
  replicas: {{ .Values.controller.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "headroom.labels" "controller" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "headroom.labels" "controller" | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: headroom
    spec:
      serviceAccountName: headroom-controller
      priorityClassName: system-cluster-critical
      {{- include "headroom.placement" (list . .Values.controller) | nindent 6 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "headroom.labels" "controller" | nindent 20 }}
      securityContext:
        runAsNonRoot: true
        {{- with .Values.controller.runAsUser }}
        runAsUser: {{ int64 . }}
        runAsGroup: {{ int64 . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{ include "headroom.container" . | indent 10 | trim }}
          args:
            - controller
            - --namespace={{ include "headroom.namespace" . }}
            - --log-level={{ .Values.logLevel }}
          ports:
            - {name: http, containerPort: 9809}
            - {name: link, containerPort: 9810}
          env:
            # Most of its heap is caches, which change little.
            - {name: GOGC, value: "50"}
          resources: {{ toJson .Values.controller.resources }}
          {{- include "headroom.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - {{ include "headroom.sidecar" (list . "provisioner") | indent 10 | trim }}
          args:
            {{- include "headroom.controllerSidecarArgs" . | nindent 12 }}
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
        - {{ include "headroom.sidecar" (list . "resizer") | indent 10 | trim }}
          args:
            {{- include "headroom.controllerSidecarArgs" . | nindent 12 }}
            - --handle-volume-inuse-error=false
            - --workers=100
          volumeMounts:
            - {name: socket, mountPath: /csi}
        {{- if include "headroom.snapshots" . }}
        - {{ include "headroom.sidecar" (list . "snapshotter") | indent 10 | trim }}
          args:
            {{- include "headroom.controllerSidecarArgs" . | nindent 12 }}
            - --feature-gates=CSIVolumeGroupSnapshot=false
            - --extra-create-metadata
            - --worker-threads=50
          volumeMounts:
            - {name: socket, mountPath: /csi}
        {{- end }}
      volumes:
        - {name: socket, emptyDir: {}}
