# A balancer on each node's userspace switch, such as VPP. Its CNI plugin must put the memif's role
# and socket in the `device-info` of network-status. Try it with upf.yaml.
serviceNetworks:
  n3:
    attachments: [default/n3-memif]
    vipPools: [10.4.0.192/28]
    podSubnets: [10.4.0.0/24]
balancers:
  n3:
    kind: DaemonSet
    networks: [{serviceNetwork: n3, attachment: default/n3-memif}]
    privileged: false
    # Where the plugin puts the sockets.
    volumes: [{name: memif, hostPath: {path: /run/memif, type: DirectoryOrCreate}}]
    volumeMounts: [{name: memif, mountPath: /run/memif}]
