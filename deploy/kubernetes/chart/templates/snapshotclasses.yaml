{{- if and (include "headroom.snapshots" .) (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1") }}
{{- range .Values.snapshotClasses }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ quote .name }}
  labels:
    {{- include "headroom.labels" "driver" | nindent 4 }}
    {{- range $key, $value := .labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
  {{- if .default }}
  annotations: {snapshot.storage.kubernetes.io/is-default-class: "true"}
  {{- end }}
driver: headroom-csi.io
deletionPolicy: {{ .deletionPolicy | default "Delete" }}
{{- end }}
{{- end }}
