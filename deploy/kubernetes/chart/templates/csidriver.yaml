apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: headroom-csi.io
  labels:
    {{- include "headroom.labels" "driver" | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: false
  storageCapacity: {{ include "headroom.capacity" . }}
  fsGroupPolicy: File
  seLinuxMount: true
  volumeLifecycleModes: [Persistent]
