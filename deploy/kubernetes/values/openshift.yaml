# For OpenShift. Untested: no test runs on OpenShift or with SELinux.
openShift: true
controller:
  runAsUser: null
