{{- range $name, $given := .Values.balancers }}
{{- /* Key by key, since `merge` would pass over `false` and mix the keys of maps. */}}
{{- $b := dict "name" $name "fullName" (print "sidelane-balancer-" $name) }}
{{- range $values := list $.Values.balancerDefaults $given }}
{{- range $key, $value := $values }}{{ $_ := set $b $key $value }}{{ end }}
{{- end }}
{{- $isDeployment := eq $b.kind "Deployment" }}
{{- $_ := set $b "surge" (or $b.surge (and $isDeployment (eq (int $b.replicas) 1))) }}
{{- if and $b.sync (not $b.syncSecret) }}
{{- $_ := set $b "syncSecret" $b.fullName }}
{{- /* Old and new replicas must share the key, or an upgrade would lose their flows. */}}
{{- $kept := dig "data" "key" "" (lookup "v1" "Secret" $.Release.Namespace $b.fullName) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $b.fullName }}
  namespace: {{ quote $.Release.Namespace }}
data:
  key: {{ $kept | default (randAlphaNum 43 | b64enc) }}
{{- end }}
{{- if and $isDeployment (gt (int $b.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $b.fullName }}
  namespace: {{ quote $.Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {sidelane.io/balancer: {{ quote $name }}}
{{- end }}
---
apiVersion: apps/v1
kind: {{ $b.kind }}
metadata:
  name: {{ $b.fullName }}
  namespace: {{ quote $.Release.Namespace }}
spec:
  {{- if $isDeployment }}
  replicas: {{ $b.replicas }}
  {{- end }}
  {{ ternary "strategy" "updateStrategy" $isDeployment }}:
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $b.surge }}
      maxUnavailable: {{ ternary 0 1 $b.surge }}
  minReadySeconds: 2
  selector:
    matchLabels: {sidelane.io/balancer: {{ quote $name }}}
  template: {{- include "sidelane.balancerPod" (list $ $b) | nindent 4 }}
{{- end }}
