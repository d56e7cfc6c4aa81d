# No special hardware: no huge pages, no CPUs of its own and no privileged balancer.
# Apply attachment.yaml first, and try it with ../web.yaml.
serviceNetworks:
  lan:
    attachments: [default/lan]
    vipPools: [10.1.0.192/27]
    podSubnets: [10.1.0.0/24]
balancers:
  lan:
    networks: [{serviceNetwork: lan, attachment: default/lan}]
    antiAffinity: preferred
    privileged: false
    cpu: 1
    hugePages: 0
