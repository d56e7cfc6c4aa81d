{{- $namespace := quote .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata: {name: sidelane-controller, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sidelane-controller}
rules:
  - {apiGroups: [sidelane.io], resources: [servicenetworks], verbs: [list, watch]}
  - {apiGroups: [sidelane.io], resources: [servicenetworks/status], verbs: [patch]}
  - {apiGroups: [""], resources: [services, pods, nodes, namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [list, watch, create, delete]}
  # For the IPAM ranges, which are the default of podSubnets.
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [list, watch]}
  # For the primary addresses that Kubernetes leaves behind when spec.selector is removed.
  - {apiGroups: [""], resources: [endpoints], verbs: [delete]}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sidelane-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sidelane-controller}
subjects: [{kind: ServiceAccount, name: sidelane-controller, namespace: {{ $namespace }}}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sidelane-agent, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sidelane-agent}
rules:
  - {apiGroups: [sidelane.io], resources: [servicenetworks], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services, pods, nodes, namespaces], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  # For the prefix lengths and the device plugin's resource, which network-status leaves out.
  - {apiGroups: [k8s.cni.cncf.io], resources: [network-attachment-definitions], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sidelane-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sidelane-agent}
subjects: [{kind: ServiceAccount, name: sidelane-agent, namespace: {{ $namespace }}}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: sidelane-node, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sidelane-node}
rules:
  - {apiGroups: [sidelane.io], resources: [servicenetworks], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services, pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sidelane-node}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sidelane-node}
subjects: [{kind: ServiceAccount, name: sidelane-node, namespace: {{ $namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sidelane-controller, namespace: {{ $namespace }}}
rules:
  # Its own Lease, and the agents' reports.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, list, watch, delete]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [sidelane-controller]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sidelane-controller, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sidelane-controller}
subjects: [{kind: ServiceAccount, name: sidelane-controller, namespace: {{ $namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sidelane-agent, namespace: {{ $namespace }}}
rules:
  # A balancer's own pod, for its network-status.
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  # Its report.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sidelane-agent, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sidelane-agent}
subjects: [{kind: ServiceAccount, name: sidelane-agent, namespace: {{ $namespace }}}]
