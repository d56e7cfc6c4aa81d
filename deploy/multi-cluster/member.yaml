# Written by deploy/generate from deploy/chart/templates/multi-cluster.yaml.
---
# What the controller of a member cluster needs beyond rbac.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: sidelane-multi-cluster}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  # The Services that stand for imports.
  - {apiGroups: [""], resources: [services], verbs: [create, patch, delete]}
  - {apiGroups: [multicluster.x-k8s.io], resources: [serviceexports], verbs: [list, watch]}
  - apiGroups: [multicluster.x-k8s.io]
    resources: [serviceimports]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [multicluster.x-k8s.io]
    resources: [serviceexports/status, serviceimports/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: sidelane-multi-cluster}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: sidelane-multi-cluster}
subjects: [{kind: ServiceAccount, name: sidelane-controller, namespace: "sidelane-system"}]
