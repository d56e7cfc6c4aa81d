{{- range $name, $spec := .Values.serviceNetworks }}
---
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata:
  name: {{ quote $name }}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
