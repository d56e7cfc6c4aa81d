# A balancer on each node's VPP, through userspace-cni. Apply attachment.yaml first, and try it
# with upf.yaml.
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
    # userspace-cni puts the socket in the volume of this name.
    volumes: [{name: shared-dir, hostPath: {path: /run/vpp/n3, type: DirectoryOrCreate}}]
    volumeMounts: [{name: shared-dir, mountPath: /run/memif}]
