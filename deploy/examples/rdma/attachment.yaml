# VFs from the SR-IOV device plugin, in a pool with `isRdma`.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: roce
  annotations: {k8s.v1.cni.cncf.io/resourceName: nvidia.com/roce}
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "roce", "plugins": [
      {"type": "sriov", "ipam": {"type": "whereabouts", "range": "10.3.0.0/24"}},
      {"type": "rdma"}]}
