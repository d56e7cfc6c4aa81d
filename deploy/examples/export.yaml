# Apply this in each cluster that runs the pods. Every member then resolves shop-clusterset to the
# ready pods of all of them. For a Service on the primary network, see export-ordinary.yaml.
apiVersion: v1
kind: Service
metadata:
  name: shop
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=shop
spec:
  clusterIP: None
  ports:
    - {name: http, port: 80}
    - {name: quic, port: 80, protocol: UDP}
---
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceExport
metadata:
  name: shop
  labels:
    # Optional: the slices get it, in the broker and in every member.
    endpointslice.kubernetes.io/managed-by: mesh.example.com
