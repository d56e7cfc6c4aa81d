{{- with .Values.controller }}{{ if .enabled -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidelane-controller
  namespace: {{ quote $.Release.Namespace }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: sidelane-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sidelane-controller}
      {{- with .podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: sidelane-controller
      {{- include "sidelane.placement" (list $ .) | nindent 6 }}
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
          {{- include "sidelane.image" $ | nindent 10 }}
          command:
            - sidelane-control
            - controller
            - --metrics=:9465
            {{- with $.Values.multiCluster }}{{ if .enabled }}
            - --cluster-id={{ required "set multiCluster.clusterId" .clusterId }}
            - --broker-namespace={{ required "set multiCluster.brokerNamespace" .brokerNamespace }}
            - --broker-kubeconfig=/etc/sidelane-broker/kubeconfig
            - --cluster-lease-seconds={{ .leaseSeconds }}
            {{- end }}{{ end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports: [{name: metrics, containerPort: 9465}]
          env: {{- include "sidelane.logging" (list $ .) | nindent 12 }}
          {{- include "sidelane.probes" $ | nindent 10 }}
          resources: {{- toYaml .resources | nindent 12 }}
          {{- include "sidelane.unprivileged" $ | nindent 10 }}
          {{- with $.Values.multiCluster }}{{ if .enabled }}
          volumeMounts: [{name: broker, mountPath: /etc/sidelane-broker, readOnly: true}]
      volumes: [{name: broker, secret: {secretName: {{ quote .brokerSecret }}}}]
          {{- end }}{{ end }}
{{- /* The controller makes its Lease. If Helm deleted that of chart 0.1.0, two might lead at once. */}}
{{- $lease := lookup "coordination.k8s.io/v1" "Lease" $.Release.Namespace "sidelane-controller" }}
{{- if dig "metadata" "annotations" "meta.helm.sh/release-name" "" $lease }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: sidelane-controller
  namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- end }}{{ end }}
