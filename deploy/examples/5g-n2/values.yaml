# N2 over two networks on SR-IOV. One balancer has a VF on each, so that it sees both paths of an
# association. Apply attachments.yaml first, and amf.yaml after.
serviceNetworks:
  n2-a:
    attachments: [telco/n2-a, sidelane-system/n2-a-dpdk]
    vipPools: [10.1.0.192/28]
    podSubnets: [10.1.0.0/24]
    natPools: [10.1.0.240/30]
    # The base stations' addresses on each path.
    routes: [{to: 172.16.0.0/16, via: 10.1.0.1}]
  n2-b:
    attachments: [telco/n2-b, sidelane-system/n2-b-dpdk]
    vipPools: [10.2.0.192/28]
    podSubnets: [10.2.0.0/24]
    natPools: [10.2.0.240/30]
    routes: [{to: 172.17.0.0/16, via: 10.2.0.1}]
balancers:
  n2:
    networks:
      - {serviceNetwork: n2-a, attachment: sidelane-system/n2-a-dpdk, resource: intel.com/n2_a_vfio}
      - {serviceNetwork: n2-b, attachment: sidelane-system/n2-b-dpdk, resource: intel.com/n2_b_vfio}
    # Two workers.
    cpu: 3
