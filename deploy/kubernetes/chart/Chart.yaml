apiVersion: v2
name: headroom
description: Node-local volumes on loop files or LVM that grow online in one step
type: application
version: 0.1.0
appVersion: latest
kubeVersion: ">=1.30.0-0"
keywords: [csi, storage, lvm]
