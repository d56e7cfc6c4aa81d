# docs/chart.md explains every value.

image:
  # No image is published. Build deploy/Containerfile, and name the result here.
  repository: localhost/sidelane
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

controller:
  enabled: true
  replicas: 2
  log: ""
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

node:
  enabled: true
  # containerd's. CRI-O's is /run/crio/crio.sock, and k3s's /run/k3s/containerd/containerd.sock.
  runtimeSocket: /run/containerd/containerd.sock
  log: ""
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: ""

# The spec of each ServiceNetwork that the release makes, by name.
serviceNetworks: {}
