# Discovery alone, as for RDMA: DNS gives the pods' secondary addresses. It needs only the
# controller. Leave spec.selector out, or Kubernetes adds the primary addresses.
apiVersion: v1
kind: Service
metadata:
  name: trainers
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports: [{name: rendezvous, port: 29500}]
