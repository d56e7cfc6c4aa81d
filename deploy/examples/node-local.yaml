# An agent on every node, and a Service that reaches the one on the caller's node or none.
apiVersion: v1
kind: Service
metadata:
  name: agent
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=agent
spec:
  internalTrafficPolicy: Local
  ports: [{name: http, port: 80}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector:
    matchLabels: {app: agent}
  # The new pod is ready before the old one goes, so no caller is refused during an update.
  updateStrategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: agent}
      annotations:
        k8s.v1.cni.cncf.io/networks: lan
    spec:
      readinessGates: [{conditionType: sidelane.io/configured}]
      containers:
        - name: agent
          image: busybox:1
          command: [sh, -c, "trap exit TERM; hostname >/tmp/index.html; httpd -f -h /tmp & wait"]
          readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}
          lifecycle:
            preStop: {sleep: {seconds: 3}}
