# DNS gives the pods' RDMA addresses, for `trainers` and for `trainer-0.trainers`. Leave
# spec.selector out, or Kubernetes adds the primary addresses.
apiVersion: v1
kind: Service
metadata:
  name: trainers
  annotations:
    sidelane.io/network: roce
    sidelane.io/selector: app=trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports: [{name: rendezvous, port: 29500}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: trainer}
spec:
  serviceName: trainers
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: trainer}
  template:
    metadata:
      labels: {app: trainer}
      annotations:
        k8s.v1.cni.cncf.io/networks: roce
    spec:
      containers:
        # In place of your job.
        - name: trainer
          image: busybox:1
          command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
          securityContext:
            capabilities: {add: [IPC_LOCK]}
          resources:
            limits: {nvidia.com/roce: 1}
