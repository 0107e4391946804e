{{- $pools := list }}
{{- range append .Values.groups .Values }}
{{- range .pools }}{{ $pools = append $pools (lower .name) }}{{ end }}
{{- end }}
{{- range .Values.storageClasses }}
{{- $pool := .pool | default "default" }}
{{- if not (has (lower $pool) $pools) }}
{{- fail (printf "the class %s uses the pool %s, which no node has: set its pool to one of %v" .name $pool (uniq $pools)) }}
{{- end }}
{{- $annotations := deepCopy (.annotations | default dict) }}
{{- if .default }}{{ $_ := set $annotations "storageclass.kubernetes.io/is-default-class" "true" }}{{ end }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "headroom.labels" "driver" | nindent 4 }}
  {{- with $annotations }}
  annotations: {{ toJson . }}
  {{- end }}
provisioner: headroom-csi.io
allowVolumeExpansion: true
reclaimPolicy: {{ .reclaimPolicy | default "Delete" }}
volumeBindingMode: {{ .volumeBindingMode | default "WaitForFirstConsumer" }}
parameters:
  pool: {{ quote $pool }}
  csi.storage.k8s.io/fstype: {{ .fsType | default "ext4" | trim | lower }}
{{- with .allowedTopologies }}
allowedTopologies: {{ toJson . }}
{{- end }}
{{- with .mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- end }}
