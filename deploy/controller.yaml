apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidelane-controller
  namespace: sidelane-system
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: sidelane-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sidelane-controller}
    spec:
      serviceAccountName: sidelane-controller
      containers:
        - name: controller
          image: localhost/sidelane:0.1.0
          command: [sidelane-control, controller]
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          securityContext:
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
