{{- with .Values.podMonitor }}{{ if .enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sidelane
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson .labels }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [sidelane-balancer, sidelane-controller, sidelane-node]
  podMetricsEndpoints: [{port: metrics}, {port: agent-metrics}]
{{- end }}{{ end }}
