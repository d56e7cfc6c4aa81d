{{/* The image of a container. Takes the root. */}}
{{- define "sidelane.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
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
