# N2 over two paths on SR-IOV, each with two arms:
#
#   base stations ── router ── n2-a ──┬──────────┬── core-a ──┬──────┐
#                                     │ balancer │            │ AMFs │
#   base stations ── router ── n2-b ──┴──────────┴── core-b ──┴──────┘
#
# One balancer has a VF on all four, so that it sees both paths of an association.
# Apply attachments.yaml first, and amf.yaml after.
serviceNetworks:
  n2-a:
    attachments: [sidelane-system/n2-a]
    vipPools: [10.1.0.192/28]
    # The base stations' addresses on each path.
    routes: [{to: 172.16.0.0/16, via: 10.1.0.1}]
    backendNetworks: [core-a]
  n2-b:
    attachments: [sidelane-system/n2-b]
    vipPools: [10.2.0.192/28]
    routes: [{to: 172.17.0.0/16, via: 10.2.0.1}]
    backendNetworks: [core-b]
  core-a:
    attachments: [telco/core-a, sidelane-system/core-a]
    podSubnets: [10.11.0.0/24]
    natPools: [10.11.0.240/30]
    # For Services that dial out, or that are not in mode full-nat.
    gatewayAddresses: [10.11.0.254]
  core-b:
    attachments: [telco/core-b, sidelane-system/core-b]
    podSubnets: [10.12.0.0/24]
    natPools: [10.12.0.240/30]
    gatewayAddresses: [10.12.0.254]
balancers:
  n2:
    networks:
      - {serviceNetwork: n2-a, attachment: sidelane-system/n2-a, resource: intel.com/path_a_vfio}
      - {serviceNetwork: n2-b, attachment: sidelane-system/n2-b, resource: intel.com/path_b_vfio}
      - {serviceNetwork: core-a, attachment: sidelane-system/core-a, resource: intel.com/path_a_vfio}
      - {serviceNetwork: core-b, attachment: sidelane-system/core-b, resource: intel.com/path_b_vfio}
    # Two workers.
    cpu: 3
