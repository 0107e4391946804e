{{/* A release in "default" gets a namespace of its own, because Helm cannot label one that it makes. */}}
{{- define "headroom.namespace" -}}
{{ eq .Release.Namespace "default" | ternary "headroom-system" .Release.Namespace }}
{{- end }}

{{- define "headroom.labels" -}}
app.kubernetes.io/name: headroom
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the root, a name and a component. */}}
{{- define "headroom.metadata" -}}
name: {{ index . 1 }}
namespace: {{ include "headroom.namespace" (index . 0) }}
labels:
  {{- include "headroom.labels" (index . 2) | nindent 2 }}
{{- end }}

{{/* Prints something if the snapshotter is to run. */}}
{{- define "headroom.snapshots" -}}
{{- $choice := toString .Values.snapshots }}
{{- if or (eq $choice "true") (and (eq $choice "auto") (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1")) }}on{{ end }}
{{- end }}

{{- define "headroom.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (include "headroom.text" (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "headroom.container" -}}
name: headroom
{{ include "headroom.image" . }}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 3
{{- end }}

{{- define "headroom.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the root and the name of a sidecar. */}}
{{- define "headroom.sidecar" -}}
{{- $values := (index . 0).Values -}}
name: {{ index . 1 }}
image: {{ index $values.sidecarImages (index . 1) | quote }}
imagePullPolicy: IfNotPresent
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson $values.sidecarResources }}
{{ include "headroom.unprivileged" . }}
{{- end }}

{{/* Takes the root and its values for node or controller. */}}
{{- define "headroom.placement" -}}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (index . 1).nodeSelector | toJson }}
tolerations: {{ toJson (index . 1).tolerations }}
{{- with (index . 0).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Helm reads every number as a float, and would print a large one with an exponent. */}}
{{- define "headroom.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{- define "headroom.pool" -}}
{{- $settings := list }}
{{- range $key, $value := . }}
{{- $settings = append $settings (printf "%s=%s" $key (include "headroom.text" $value)) }}
{{- end }}
{{- printf "--pool=%s" (join "," $settings) | replace "$" "$$" | quote }}
{{- end }}

{{- define "headroom.monitoringMetadata" -}}
{{ include "headroom.metadata" (list . "headroom" "monitoring") }}
{{- range $key, $value := .Values.monitoring.labels }}
  {{ quote $key }}: {{ quote $value }}
{{- end }}
{{- end }}
