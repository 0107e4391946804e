{{- $critical := list }}
{{- range list "controller" "node" }}
{{- $class := include "headroom.priorityClass" (list $ .) }}
{{- if hasPrefix "system-" $class }}{{ $critical = append $critical $class }}{{ end }}
{{- end }}
{{- if $critical }}
# It limits nothing. GKE admits these priority classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "headroom.metadata" (list . "headroom-critical-pods" "driver") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ uniq $critical | toJson }}}
{{- end }}
