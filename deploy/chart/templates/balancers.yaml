{{- range $name, $given := .Values.balancers }}
{{- /* Key by key, since `merge` would pass over `false` and mix the keys of maps. */}}
{{- $b := dict "name" $name "fullName" (print "sidelane-balancer-" $name) }}
{{- range $values := list $.Values.balancerDefaults $given }}
{{- range $key, $value := $values }}{{ $_ := set $b $key $value }}{{ end }}
{{- end }}
{{- $isDeployment := eq $b.kind "Deployment" }}
{{- $isFixed := false }}
{{- range $b.networks }}
{{- if or .ips .mac }}{{ $isFixed = true }}{{ end }}
{{- $network := get $.Values.serviceNetworks .serviceNetwork }}
{{- if and $network (not (has .attachment $network.attachments)) }}
{{- fail (printf "balancer %s: ServiceNetwork %s does not list the attachment %s; correct it, or add it to that network's attachments" $name .serviceNetwork .attachment) }}
{{- end }}
{{- end }}
{{- if and $isFixed (or $b.surge (and $isDeployment (gt (int $b.replicas) 1))) }}
{{- fail (printf "balancer %s: two pods would have the same `ips` or `mac`; set `replicas: 1` and no `surge`, or leave them to IPAM" $name) }}
{{- end }}
{{- $_ := set $b "surge" (or $b.surge (and $isDeployment (eq (int $b.replicas) 1) (not $isFixed))) }}
{{- if and $b.sync (not $b.syncSecret) }}
{{- $found := lookup "v1" "Secret" $.Release.Namespace $b.fullName }}
---
# The first replica to start puts a key in it.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $b.fullName }}
  namespace: {{ quote $.Release.Namespace }}
{{- /* Helm would remove a key that chart 0.1.0 made, and old and new replicas must share it. */}}
{{- if not (dig "metadata" "annotations" "sidelane.io/key-from-balancer" "" $found) }}
{{- with dig "data" "key" "" $found }}
data:
  key: {{ . }}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $b.fullName }}
  namespace: {{ quote $.Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $b.fullName }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $b.fullName }}
  namespace: {{ quote $.Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $b.fullName }}}
subjects: [{kind: ServiceAccount, name: sidelane-agent, namespace: {{ quote $.Release.Namespace }}}]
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
