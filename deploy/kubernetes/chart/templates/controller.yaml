{{- define "headroom.controllerSidecarArgs" -}}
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
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller" "controller") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "headroom.labels" "controller" | nindent 4 }}
  ports:
    - {name: link, port: 9810}
{{- range until (include "headroom.replicas" . | int) }}
---
# Every node dials each replica. A pod's own address would change at a restart, and stay in DNS caches.
apiVersion: v1
kind: Service
metadata:
  {{- include "headroom.metadata" (list $ (print "headroom-controller-" .) "controller") | nindent 2 }}
spec:
  # A replica is ready only after the nodes have reached it.
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: headroom-controller-{{ . }}
  ports:
    - {name: link, port: 9810}
{{- end }}
{{- if ne (toString .Values.controller.podDisruptionBudget) "false" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller" "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "headroom.labels" "controller" | nindent 6 }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller" "controller") | nindent 2 }}
spec:
  serviceName: headroom-controller
  replicas: {{ include "headroom.replicas" . }}
  {{- with .Values.controller.updateStrategy }}
  updateStrategy: {{ toJson . }}
  {{- end }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "headroom.labels" "controller" | nindent 6 }}
  template:
    metadata:
      {{- include "headroom.podMetadata" (list .Values.controller (include "headroom.labels" "controller" | fromYaml)) | nindent 6 }}
    spec:
      serviceAccountName: headroom-controller
      {{- include "headroom.placement" (list . "controller") | nindent 6 }}
      affinity:
        {{- $affinity := .Values.controller.affinity | default dict }}
        {{- range $kind, $rules := $affinity }}
        {{ $kind }}: {{ toJson $rules }}
        {{- end }}
        {{- if not (hasKey $affinity "podAntiAffinity") }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "headroom.labels" "controller" | nindent 20 }}
        {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- with .Values.controller.runAsUser }}
        runAsUser: {{ include "headroom.text" . | trim }}
        runAsGroup: {{ include "headroom.text" . | trim }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{ include "headroom.container" (list . .Values.controller "/readyz") | indent 10 | trim }}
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
            {{- if eq (include "headroom.capacity" .) "true" }}
            - --enable-capacity
            - --capacity-poll-interval=15s
            - --capacity-threads=4
            - --kube-api-capacity-qps=100
            - --kube-api-capacity-burst=200
            {{- end }}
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
