{{- with .Values.monitoring }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "headroom.monitoringMetadata" $ | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: headroom}
  podMetricsEndpoints:
    - port: http
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "headroom.monitoringMetadata" $ | nindent 2 }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headroom.monitoringMetadata" $ | nindent 2 }}
    grafana_dashboard: "1"
data:
  headroom.json: {{ $.Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
