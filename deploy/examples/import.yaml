# Gives the import of export.yaml a VIP in one cluster, with three new flows in four going east.
# The controller writes the rest of the ServiceImport, so use `kubectl apply --server-side`.
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceImport
metadata:
  name: shop
  annotations:
    sidelane.io/network: lan
    sidelane.io/cluster-weights: east=3,west=1
---
# The other clusters' pods must be routed to, and believed.
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata: {name: lan}
spec:
  attachments: [default/lan]
  vipPools: [10.1.0.192/27]
  podSubnets: [10.1.0.0/24, 10.2.0.0/24]
  routes: [{to: 10.2.0.0/24, via: 10.1.0.1}]
