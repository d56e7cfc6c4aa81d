# Each path has a card, with VFs on their kernel driver for the AMFs, and VFs on vfio-pci for the
# balancers. Only the balancers are on the routers' VLANs, 101 and 102.
# The resources are those of your SR-IOV device plugin's configuration.
# The balancers' attachments are in their own namespace, as Multus' namespaceIsolation demands.
apiVersion: v1
kind: Namespace
metadata:
  name: sidelane-system
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: Namespace
metadata: {name: telco}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: n2-a
  namespace: sidelane-system
  annotations: {k8s.v1.cni.cncf.io/resourceName: intel.com/path_a_vfio}
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "n2-a", "type": "sriov", "vlan": 101, "trust": "on",
     "ipam": {"type": "whereabouts", "range": "10.1.0.10-10.1.0.99/24"}}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: core-a
  namespace: sidelane-system
  annotations: {k8s.v1.cni.cncf.io/resourceName: intel.com/path_a_vfio}
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "core-a", "type": "sriov", "vlan": 111, "trust": "on",
     "ipam": {"type": "whereabouts", "range": "10.11.0.10-10.11.0.99/24"}}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: core-a
  namespace: telco
  annotations: {k8s.v1.cni.cncf.io/resourceName: intel.com/path_a_netdevice}
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "core-a", "type": "sriov", "vlan": 111,
     "ipam": {"type": "whereabouts", "range": "10.11.0.10-10.11.0.99/24"}}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: n2-b
  namespace: sidelane-system
  annotations: {k8s.v1.cni.cncf.io/resourceName: intel.com/path_b_vfio}
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "n2-b", "type": "sriov", "vlan": 102, "trust": "on",
     "ipam": {"type": "whereabouts", "range": "10.2.0.10-10.2.0.99/24"}}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: core-b
  namespace: sidelane-system
  annotations: {k8s.v1.cni.cncf.io/resourceName: intel.com/path_b_vfio}
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "core-b", "type": "sriov", "vlan": 112, "trust": "on",
     "ipam": {"type": "whereabouts", "range": "10.12.0.10-10.12.0.99/24"}}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: core-b
  namespace: telco
  annotations: {k8s.v1.cni.cncf.io/resourceName: intel.com/path_b_netdevice}
spec:
  config: |
    {"cniVersion": "1.0.0", "name": "core-b", "type": "sriov", "vlan": 112,
     "ipam": {"type": "whereabouts", "range": "10.12.0.10-10.12.0.99/24"}}
