# For the broker: one namespace, and an account that can do nothing outside it.
apiVersion: v1
kind: Namespace
metadata: {name: sidelane-broker}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: member, namespace: sidelane-broker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sidelane-member, namespace: sidelane-broker}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sidelane-member, namespace: sidelane-broker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sidelane-member}
subjects: [{kind: ServiceAccount, name: member, namespace: sidelane-broker}]
