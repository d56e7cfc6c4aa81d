{{- with .Values.node }}{{ if .enabled -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sidelane-node
  namespace: {{ quote $.Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sidelane-node}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sidelane-node}
      {{- with .podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: sidelane-node
      {{- include "sidelane.placement" (list $ .) | nindent 6 }}
      containers:
        - name: node
          {{- include "sidelane.image" $ | nindent 10 }}
          command:
            - sidelane-control
            - node
            - {{ print "--runtime-endpoint=" .runtimeSocket | quote }}
            - --metrics=:9465
          ports: [{name: metrics, containerPort: 9465}]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- include "sidelane.logging" (list $ .) | nindent 12 }}
          {{- include "sidelane.probes" $ | nindent 10 }}
          resources: {{- toYaml .resources | nindent 12 }}
          # To enter pods' network namespaces and write their sysctls.
          securityContext: {privileged: true, runAsUser: 0, readOnlyRootFilesystem: true}
          {{- if $.Values.serviceNetworks }}
          # On uninstalling, it then sees the ServiceNetworks go and undoes its work in the pods.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          {{- end }}
          volumeMounts:
            - {name: runtime, mountPath: {{ dir .runtimeSocket | quote }}}
            - {name: namespaces, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: state, mountPath: /run/sidelane/node}
      volumes:
        # The directory, since a restart of the runtime replaces its socket.
        - name: runtime
          hostPath: {path: {{ dir .runtimeSocket | quote }}, type: Directory}
        - name: namespaces
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /run/sidelane/node, type: DirectoryOrCreate}
{{- end }}{{ end }}
