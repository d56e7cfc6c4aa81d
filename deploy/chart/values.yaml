# docs/reference/chart.md explains every value.

image:
  # No image is published. Build deploy/Containerfile, and name the result here.
  repository: localhost/sidelane
  # The chart's appVersion by default.
  tag: ""
  # As sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

logs:
  format: text

# For the Prometheus Operator. Every pod serves metrics with or without it.
podMonitor:
  enabled: false
  labels: {}

controller:
  enabled: true
  replicas: 2
  log: ""
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
  podAnnotations: {}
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
  podAnnotations: {}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  priorityClassName: ""

multiCluster:
  enabled: false
  clusterId: ""
  brokerNamespace: ""
  # A Secret of yours, with the entry `kubeconfig`.
  brokerSecret: sidelane-broker
  leaseSeconds: 30

# The spec of each ServiceNetwork that the release makes, by name.
serviceNetworks: {}

# The balancers, by name. Each has `networks`, and any key of balancerDefaults, which it replaces.
#   n2:
#     networks: [{serviceNetwork: n2, attachment: sidelane-system/n2, resource: intel.com/n2}]
balancers: {}

balancerDefaults:
  kind: Deployment
  replicas: 2
  # Whether an update starts a new pod before it stops an old one. A lone replica always does.
  surge: false
  antiAffinity: required
  privileged: true
  extraCapabilities: []
  # One CPU is for housekeeping, and each further one has a worker.
  cpu: 2
  memory: 512Mi
  hugePages: 1Gi
  hugePageSize: 2Mi
  # For each of the other containers.
  sidecarResources: {cpu: 200m, memory: 256Mi}
  sync: true
  # A Secret of yours, with the entry `key`. Without one, the replicas make a key.
  syncSecret: ""
  bgp: false
  # The Secrets that `passwordSecret` may name. Those in `serviceNetworks` above need no listing.
  bgpSecrets: []
  # Keys of the dataplane's configuration file, such as `connections` and `hash_seed`.
  settings: {}
  log: ""
  extraAgentArgs: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  runtimeClassName: ""
  # For the dataplane's container, as for the socket of a memif or vhost-user attachment.
  volumes: []
  volumeMounts: []
