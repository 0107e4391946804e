# For MicroK8s. Untested: no test runs on MicroK8s.
# /var/lib/kubelet is only a symbolic link there, and kubelet gives the driver paths under the real directory.
node:
  kubeletDir: /var/snap/microk8s/common/var/lib/kubelet
