# With a `kubeconfig`, userspace-cni names the socket in the pod's userspace/configuration-data.
# Multus' namespaceIsolation lets every pod, and so the balancer, use the attachments of `default`.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata: {name: n3-memif, namespace: default}
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "n3-memif",
      "type": "userspace",
      "kubeconfig": "/etc/cni/net.d/multus.d/multus.kubeconfig",
      "host": {
        "engine": "vpp",
        "iftype": "memif",
        "netType": "bridge",
        "memif": {"role": "master", "mode": "ethernet"},
        "bridge": {"bridgeName": "4"}
      },
      "container": {"engine": "vpp", "iftype": "memif", "netType": "interface"},
      "ipam": {"type": "whereabouts", "range": "10.4.0.10-10.4.0.99/24"}
    }
