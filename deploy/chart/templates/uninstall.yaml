{{- define "sidelane.uninstallHook" -}}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-weight: {{ quote . }}
{{- end }}
{{- $namespace := quote .Release.Namespace }}
{{- $roles := list (list "ClusterRole" "controller") (list "ClusterRole" "node") (list "Role" "controller") (list "Role" "uninstall") }}
{{- if .Values.multiCluster.enabled }}{{ $roles = append $roles (list "ClusterRole" "multi-cluster") }}{{ end }}
{{- if .Values.controller.enabled -}}
# These exist only while `helm uninstall` runs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sidelane-uninstall
  namespace: {{ $namespace }}
  {{- include "sidelane.uninstallHook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sidelane-uninstall
  namespace: {{ $namespace }}
  {{- include "sidelane.uninstallHook" 0 | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [deployments, daemonsets]
    resourceNames: [sidelane-controller, sidelane-node]
    verbs: [get, delete]
{{- range $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ first . }}Binding
metadata:
  name: sidelane-uninstall-{{ last . }}
  {{- if eq (first .) "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  {{- include "sidelane.uninstallHook" 1 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ first . }}, name: sidelane-{{ last . }}}
subjects: [{kind: ServiceAccount, name: sidelane-uninstall, namespace: {{ $namespace }}}]
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sidelane-uninstall
  namespace: {{ $namespace }}
  {{- include "sidelane.uninstallHook" 2 | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: sidelane-uninstall
      restartPolicy: Never
      {{- include "sidelane.placement" (list $ .Values.controller) | nindent 6 }}
      containers:
        - name: uninstall
          {{- include "sidelane.image" $ | nindent 10 }}
          command: [sidelane-control, uninstall]
          env: {{- include "sidelane.logging" (list $ .Values.controller) | nindent 12 }}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          {{- include "sidelane.unprivileged" $ | nindent 10 }}
{{- end }}
