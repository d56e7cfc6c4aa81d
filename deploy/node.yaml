# Written by deploy/generate from deploy/chart/templates/node.yaml.
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidelane-node
  namespace: "sidelane-system"
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sidelane-node}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sidelane-node}
    spec:
      serviceAccountName: sidelane-node
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: node
          image: "localhost/sidelane:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - sidelane-control
            - node
            - "--runtime-endpoint=/run/containerd/containerd.sock"
            - --metrics=:9465
          ports: [{name: metrics, containerPort: 9465}]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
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
              cpu: 10m
              memory: 32Mi
          # To enter pods' network namespaces and write their sysctls.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: runtime, mountPath: "/run/containerd"}
            - {name: namespaces, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: state, mountPath: /run/sidelane/node}
      volumes:
        # The directory, since a restart of the runtime replaces its socket.
        - name: runtime
          hostPath: {path: "/run/containerd", type: Directory}
        - name: namespaces
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /run/sidelane/node, type: DirectoryOrCreate}
