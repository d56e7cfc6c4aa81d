# A TCP server that listens on all addresses needs no change to be a DSR backend.
apiVersion: v1
kind: Service
metadata:
  name: web
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=web
spec:
  type: LoadBalancer
  loadBalancerClass: sidelane.io/lb
  ports: [{name: http, port: 80}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations:
        k8s.v1.cni.cncf.io/networks: lan
    spec:
      # A rollout then waits until a new pod can take traffic.
      readinessGates: [{conditionType: sidelane.io/configured}]
      containers:
        - name: web
          image: busybox:1
          command: [sh, -c, "trap exit TERM; hostname >/tmp/index.html; httpd -f -h /tmp & wait"]
          readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}
          # It goes on serving until the balancers have heard that it is leaving.
          lifecycle:
            preStop: {sleep: {seconds: 3}}
---
apiVersion: v1
kind: Pod
metadata:
  name: client
  annotations:
    k8s.v1.cni.cncf.io/networks: lan
spec:
  containers:
    - name: client
      image: busybox:1
      command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
