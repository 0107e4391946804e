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

{{/* Takes the root, its values for node or controller, and the path that says that it has started. */}}
{{- define "headroom.container" -}}
{{- $startup := dict "httpGet" (dict "path" (index . 2) "port" "http") "periodSeconds" 1 "timeoutSeconds" 30 "failureThreshold" 600 -}}
{{- $liveness := dict "httpGet" (dict "path" "/healthz" "port" "http") "periodSeconds" 30 "timeoutSeconds" 30 "failureThreshold" 10 -}}
name: headroom
{{ include "headroom.image" (index . 0) }}
startupProbe: {{ mergeOverwrite $startup ((index . 1).startupProbe | default dict) | toJson }}
# A restart helps only a driver that is stuck for good, and harms one on a node that is merely busy.
livenessProbe: {{ mergeOverwrite $liveness ((index . 1).livenessProbe | default dict) | toJson }}
{{- end }}

{{/* Takes the root and a component. The defaults stand here too, for `helm upgrade --reuse-values`. */}}
{{- define "headroom.priorityClass" -}}
{{- $default := eq (index . 1) "node" | ternary "system-node-critical" "system-cluster-critical" }}
{{- dig "priorityClassName" $default (index (index . 0).Values (index . 1)) }}
{{- end }}

{{- define "headroom.capacity" -}}
{{ ne (toString .Values.storageCapacity) "false" }}
{{- end }}

{{- define "headroom.replicas" -}}
{{ toString .Values.controller.replicas | trim }}
{{- end }}

{{/* Takes the values for node or controller, and the labels that select its pods. */}}
{{- define "headroom.podMetadata" -}}
labels: {{ merge (index . 1) ((index . 0).podLabels | default dict) | toJson }}
annotations: {{ merge (dict "kubectl.kubernetes.io/default-container" "headroom") ((index . 0).podAnnotations | default dict) | toJson }}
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

{{/* Takes the root and a component. */}}
{{- define "headroom.placement" -}}
{{- $values := index (index . 0).Values (index . 1) -}}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $values.nodeSelector | toJson }}
tolerations: {{ toJson $values.tolerations }}
{{- with include "headroom.priorityClass" . }}
priorityClassName: {{ quote . }}
{{- end }}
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
