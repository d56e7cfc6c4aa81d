# Written by deploy/generate from deploy/chart/templates/controller.yaml.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidelane-controller
  namespace: "sidelane-system"
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: sidelane-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sidelane-controller}
    spec:
      serviceAccountName: sidelane-controller
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: sidelane-controller}
      containers:
        - name: controller
          image: "localhost/sidelane:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - sidelane-control
            - controller
            - --metrics=:9465
          ports: [{name: metrics, containerPort: 9465}]
          env:
            - {name: SIDELANE_LOG_FORMAT, value: text}
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
