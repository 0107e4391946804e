{{- $namespace := include "headroom.namespace" . }}
{{- range list "controller" "node" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "headroom.metadata" (list $ (print "headroom-" .) .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "headroom.metadata" (list $ (print "headroom-" .) .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: headroom-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: headroom-{{ . }}, namespace: {{ $namespace }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "headroom.metadata" (list . "headroom-node" "node") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [headroom-controller-certificate], verbs: [get]}
  {{- if .Values.openShift }}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "headroom.metadata" (list . "headroom-controller" "controller") | nindent 2 }}
rules:
  # The key and its certificate. RBAC cannot limit "create" to a name.
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [headroom-controller-key], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [headroom-controller-certificate], verbs: [get, update]}
  # The sidecars' leader election, and published capacity, which the StatefulSet owns.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  - {apiGroups: [storage.k8s.io], resources: [csistoragecapacities], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headroom-controller
  labels:
    {{- include "headroom.labels" "controller" | nindent 4 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes], verbs: [get, list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattributesclasses], verbs: [list, watch]}
  {{- if include "headroom.snapshots" . }}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots], verbs: [get, list, watch, update]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: headroom-controller
  labels:
    {{- include "headroom.labels" "controller" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: headroom-controller}
subjects:
  - {kind: ServiceAccount, name: headroom-controller, namespace: {{ $namespace }}}
