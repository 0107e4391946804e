{{- $namespace := include "headroom.namespace" . }}
{{- $kubelet := clean .Values.node.kubeletDir }}
{{- $plugin := print $kubelet "/plugins/headroom-csi.io" }}
{{- $grouped := list }}
{{- range .Values.groups }}{{ $grouped = append $grouped .name }}{{ end }}
{{- /* One DaemonSet for each group, and one for all other nodes. No node can match two. */}}
{{- range $group := prepend .Values.groups (dict "name" "" "pools" .Values.pools) }}
{{- $name := "headroom-node" }}
{{- with $group.name }}{{ $name = printf "headroom-node-%s" (regexReplaceAll "[^a-z0-9]" (lower .) "-") | trunc 63 | trimSuffix "-" }}{{ end }}
{{- $dirs := list }}
{{- $lvm := false }}
{{- $names := list }}
{{- range $group.pools }}
{{- if has (lower .name) $names }}{{ fail (printf "two pools of one node are named %s: give each its own name" .name) }}{{ end }}
{{- $names = append $names (lower .name) }}
{{- if and (gt (.overcommit | default 1 | toString | trim | float64) 1.0) (not .thin) (not .thinpool) }}
{{- fail (printf "pool %s: only a thin pool can overcommit: remove overcommit, or set thin or thinpool" .name) }}
{{- end }}
{{- if .dir }}{{ $dirs = append $dirs (clean .dir) }}{{ else }}{{ $lvm = true }}{{ end }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "headroom.metadata" (list $ $name "node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "headroom.labels" "node" | nindent 6 }}
      app.kubernetes.io/instance: {{ $name }}
  updateStrategy: {{ $.Values.node.updateStrategy | default (dict "rollingUpdate" (dict "maxUnavailable" "10%")) | toJson }}
  template:
    metadata:
      {{- $labels := set (include "headroom.labels" "node" | fromYaml) "app.kubernetes.io/instance" $name }}
      {{- include "headroom.podMetadata" (list $.Values.node $labels) | nindent 6 }}
    spec:
      serviceAccountName: headroom-node
      {{- include "headroom.placement" (list $ "node") | nindent 6 }}
      {{- $affinity := deepCopy ($.Values.node.affinity | default dict) }}
      {{- if $grouped }}
      {{- $rest := empty $group.name }}
      {{- $inGroup := dict "key" $.Values.groupLabel "operator" (ternary "NotIn" "In" $rest) "values" (ternary $grouped (list $group.name) $rest) }}
      {{- /* A node needs to match only one term, so each gets the group's condition. */}}
      {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
      {{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list (dict)) $affinity }}
      {{- range $terms }}{{ $_ := set . "matchExpressions" (append (.matchExpressions | default list) $inGroup) }}{{ end }}
      {{- $affinity = mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) }}
      {{- end }}
      {{- with $affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      containers:
        - {{ include "headroom.container" (list $ $.Values.node "/healthz") | indent 10 | trim }}
          args:
            - node
            - --namespace={{ $namespace }}
            - --node-id=$(NODE_NAME)
            - --endpoint=unix:///csi/csi.sock
            - {{ print "--state-dir=" $plugin "/state" | quote }}
            - {{ print "--kubelet-dir=" $kubelet | quote }}
            - --expansion={{ $.Values.expansion }}
            {{- with $.Values.freezeLimit }}
            - --freeze-limit={{ . }}
            {{- end }}
            - --log-level={{ $.Values.logLevel }}
            {{- range until (include "headroom.replicas" $ | int) }}
            - --controller=headroom-controller-{{ . }}.{{ $namespace }}.svc:9810
            {{- end }}
            {{- range $group.pools }}
            - {{ include "headroom.pool" . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports:
            - {name: http, containerPort: 9809}
          resources: {{ toJson $.Values.node.resources }}
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: plugins, mountPath: {{ print $kubelet "/plugins" | quote }}, mountPropagation: Bidirectional}
            - {name: pods, mountPath: {{ print $kubelet "/pods" | quote }}, mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            # Before containerd 2.0.3, even a privileged container's own /sys is read-only.
            - {name: sys, mountPath: /sys}
            # Kubelet's socket there shows where kubelet takes its root directory to be.
            - {name: pod-resources, mountPath: {{ print $kubelet "/pod-resources" | quote }}, readOnly: true}
            - {name: token, mountPath: /run/headroom, readOnly: true}
            {{- if $lvm }}
            - {name: lvm-locks, mountPath: /run/lock/lvm}
            {{- end }}
            {{- range $index, $dir := $dirs }}
            - {name: pool-{{ $index }}, mountPath: {{ quote $dir }}, mountPropagation: HostToContainer}
            {{- end }}
        # It lets applications go on if the driver dies, or cannot start again, while it holds their writes.
        - name: watchdog
          {{- include "headroom.image" $ | nindent 10 }}
          args:
            - watchdog
            - {{ print "--state-dir=" $plugin "/state" | quote }}
            {{- range $group.pools }}
            - {{ include "headroom.pool" . }}
            {{- end }}
          resources: {{ toJson $.Values.sidecarResources }}
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts:
            - {name: plugins, mountPath: {{ print $kubelet "/plugins" | quote }}, mountPropagation: HostToContainer}
            {{- if $lvm }}
            - {name: dev, mountPath: /dev}
            - {name: lvm-locks, mountPath: /run/lock/lvm}
            {{- end }}
        - {{ include "headroom.sidecar" (list $ "registrar") | indent 10 | trim }}
          args:
            - --csi-address=/csi/csi.sock
            # It exits if the driver takes longer to answer, and a booting node is slow.
            - --timeout=30s
            - {{ print "--kubelet-registration-path=" $plugin "/csi.sock" | quote }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: registration, mountPath: /registration}
      # Under SELinux, only this type may reach a privileged container's socket.
      securityContext:
        seLinuxOptions: {type: spc_t}
      volumes:
        - {name: socket, hostPath: {path: {{ quote $plugin }}, type: DirectoryOrCreate}}
        - {name: plugins, hostPath: {path: {{ print $kubelet "/plugins" | quote }}, type: Directory}}
        - {name: pods, hostPath: {path: {{ print $kubelet "/pods" | quote }}, type: Directory}}
        - {name: registration, hostPath: {path: {{ print $kubelet "/plugins_registry" | quote }}, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: pod-resources, hostPath: {path: {{ print $kubelet "/pod-resources" | quote }}, type: DirectoryOrCreate}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: headroom-csi.io, expirationSeconds: 3600}
        {{- if $lvm }}
        - {name: lvm-locks, hostPath: {path: /run/lock/lvm, type: DirectoryOrCreate}}
        {{- end }}
        {{- range $index, $dir := $dirs }}
        - {name: pool-{{ $index }}, hostPath: {path: {{ quote $dir }}, type: DirectoryOrCreate}}
        {{- end }}
{{- end }}
