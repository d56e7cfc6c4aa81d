# `master` is the nodes' interface on the network. host-local gives each node the same addresses,
# so with more than one node use whereabouts, as ../5g-n2 does.
# Multus' namespaceIsolation lets every pod, and so the balancer, use the attachments of `default`.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata: {name: lan, namespace: default}
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "lan",
      "type": "macvlan",
      "master": "eth1",
      "mode": "bridge",
      "ipam": {
        "type": "host-local",
        "ranges": [[{"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.10", "rangeEnd": "10.1.0.99"}]]
      }
    }
