{{/* The image of a container. Takes the root. */}}
{{- define "sidelane.image" -}}
{{- $version := print ":" (.Values.image.tag | default .Chart.AppVersion) }}
{{- with .Values.image.digest }}{{ $version = print "@" . }}{{ end -}}
image: {{ print .Values.image.repository $version | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Where a pod may run, and how it gets its image. Takes the root and the part's values. */}}
{{- define "sidelane.placement" -}}
{{- $root := index . 0 }}{{ $part := index . 1 -}}
enableServiceLinks: false
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" }}
{{- with get $part $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- with $part.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* A sidelane-control container's variables for its log. Takes the root and the part's values. */}}
{{- define "sidelane.logging" -}}
- {name: SIDELANE_LOG_FORMAT, value: {{ (index . 0).Values.logs.format }}}
{{- with (index . 1).log }}
- {name: RUST_LOG, value: {{ quote . }}}
{{- end }}
{{- end }}

{{/* The probes of the controller and the node role. */}}
{{- define "sidelane.probes" -}}
livenessProbe:
  httpGet: {path: /livez, port: metrics}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 10
{{- end }}

{{/* The security context of a container that needs no privilege. */}}
{{- define "sidelane.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
