# headroom.yaml is the chart with its default values. `make manifests` renders it.
resources:
  - headroom.yaml
