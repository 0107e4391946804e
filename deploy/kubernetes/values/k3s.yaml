# For k3s. Untested: no test runs on k3s.
# k3s keeps kubelet's directory in the usual place unless it was started with another root-dir.
# Its class local-path is the default one; to make headroom the default, start k3s with --disable=local-storage.
node:
  kubeletDir: /var/lib/kubelet
