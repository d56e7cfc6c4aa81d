# An ordinary Service on the primary network: kube-proxy still forwards it within its cluster. Every
# member resolves stock-clusterset to the ready pods of all clusters that apply this.
apiVersion: v1
kind: Service
metadata:
  name: stock
spec:
  selector: {app: stock}
  ports: [{name: http, port: 80}]
---
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceExport
metadata:
  name: stock
