{{- if eq .Release.Namespace "default" }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "headroom.namespace" . }}
  labels:
    app.kubernetes.io/name: headroom
    # The node pods mount filesystems.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
    pod-security.kubernetes.io/audit: privileged
  annotations:
    # A namespace takes a while to go, and nothing can be installed in it meanwhile.
    helm.sh/resource-policy: keep
{{- end }}
