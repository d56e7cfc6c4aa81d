{{/* A balancer's pod template. Takes the root and the balancer's values. */}}
{{- define "sidelane.balancerPod" -}}
{{- $root := index . 0 }}{{ $b := index . 1 }}

{{- /* Networks that name one attachment are VLANs on one port. */}}
{{- $attachments := list }}{{ $ports := dict }}{{ $devices := dict }}
{{- range $b.networks }}
  {{- if not (hasKey $ports .attachment) }}
    {{- /* By name, since Multus gives net1 to the first of its defaultNetworks. */}}
    {{- $request := dict "namespace" (dir .attachment) "name" (base .attachment) "interface" (print "sidelane" (add1 (len $attachments))) }}
    {{- $attachments = append $attachments (merge $request (pick . "ips" "mac")) }}
    {{- $_ := set $ports .attachment (print "net" (len $attachments)) }}
    {{- with .resource }}{{ $_ := set $devices . (add1 (get $devices . | default 0)) }}{{ end }}
  {{- else if or .ips .mac }}
    {{- fail (printf "balancer %s: give `ips` and `mac` with the first network that has the attachment %s" $b.name .attachment) }}
  {{- end }}
{{- end }}

{{- $limits := merge (dict "cpu" $b.cpu "memory" $b.memory) $devices }}
{{- $medium := "Memory" }}
{{- if ne (toString $b.hugePages) "0" }}
  {{- $_ := set $limits (print "hugepages-" $b.hugePageSize) $b.hugePages }}
  {{- if eq $b.hugePageSize "2Mi" }}{{ $medium = "HugePages-2Mi" }}{{ end }}
{{- end }}

{{- /* The kubelet brings the passwords to the dataplane alone, so no role reads a Secret. */}}
{{- $bgpSecrets := $b.bgpSecrets | default list }}
{{- range $b.networks }}
  {{- range dig .serviceNetwork "bgp" "peers" list $root.Values.serviceNetworks }}
    {{- with .passwordSecret }}{{ $bgpSecrets = append $bgpSecrets . }}{{ end }}
  {{- end }}
{{- end }}
{{- $bgpSecrets = $bgpSecrets | uniq | sortAlpha }}

{{- $settings := deepCopy $b.settings }}
{{- $fetchesKey := and $b.sync (not $b.syncSecret) }}
{{- if and $b.sync (not $settings.sync) }}
  {{- $_ := set $settings "sync" (dict "listen" "[::]:7946" "secret_file" "/etc/sidelane-sync/key") }}
{{- end -}}

metadata:
  labels:
    app.kubernetes.io/name: sidelane-balancer
    sidelane.io/balancer: {{ quote $b.name }}
    {{- with $b.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations:
    k8s.v1.cni.cncf.io/networks: {{ toJson $attachments | quote }}
    kubectl.kubernetes.io/default-container: dataplane
    {{- with $b.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: sidelane-agent
  # The dataplane, which reads untrusted packets, gets no token.
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 30
  {{- include "sidelane.placement" (list $root $b) | nindent 2 }}
  {{- with $b.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  {{- if and (eq $b.kind "Deployment") (ne $b.antiAffinity "none") }}
  {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (dict "sidelane.io/balancer" $b.name)) }}
  affinity:
    podAntiAffinity:
      {{- if and (eq $b.antiAffinity "required") (ne (int $b.replicas) 1) }}
      requiredDuringSchedulingIgnoredDuringExecution: {{- list $term | toYaml | nindent 8 }}
      {{- else }}
      preferredDuringSchedulingIgnoredDuringExecution:
        {{- list (dict "weight" 100 "podAffinityTerm" $term) | toYaml | nindent 8 }}
      {{- end }}
  {{- end }}
  initContainers:
    - name: configure
      {{- include "sidelane.image" $root | nindent 6 }}
      command:
        - sidelane-control
        - configure
        - --settings
        - {{ toJson $settings | quote }}
        {{- if $fetchesKey }}
        - --sync-secret={{ $b.fullName }}
        {{- end }}
      env:
        {{- include "sidelane.ownPod" $root | nindent 8 }}
        {{- include "sidelane.logging" (list $root $b) | nindent 8 }}
      resources: {{- include "sidelane.guaranteed" $b.sidecarResources | nindent 8 }}
      {{- include "sidelane.rootWith" (list "NET_ADMIN") | nindent 6 }}
      volumeMounts:
        - {name: config, mountPath: /etc/sidelane}
        {{- if $fetchesKey }}
        - {name: sync, mountPath: /etc/sidelane-sync}
        {{- end }}
        - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    # As sidecars, these run on until the dataplane has handed its traffic over.
    - name: agent
      restartPolicy: Always
      {{- include "sidelane.image" $root | nindent 6 }}
      command:
        - sidelane-control
        - agent
        {{- range $b.networks }}
        - --network={{ .serviceNetwork }}
        - --port={{ .serviceNetwork }}={{ get $ports .attachment }}
        {{- end }}
        - --addresses-from=/etc/sidelane/addresses.json
        - --metrics=:9465
        {{- if $b.sync }}
        - --peer-selector=sidelane.io/balancer={{ $b.name }}
        {{- end }}
        {{- range $b.extraAgentArgs }}
        - {{ quote . }}
        {{- end }}
      ports: [{name: agent-metrics, containerPort: 9465}]
      env:
        {{- include "sidelane.ownPod" $root | nindent 8 }}
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        {{- include "sidelane.logging" (list $root $b) | nindent 8 }}
      resources: {{- include "sidelane.guaranteed" $b.sidecarResources | nindent 8 }}
      {{- include "sidelane.unprivileged" $root | nindent 6 }}
      volumeMounts:
        - {name: config, mountPath: /etc/sidelane, readOnly: true}
        - {name: sockets, mountPath: /run/sidelane, readOnly: true}
        - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    {{- if $b.bgp }}
    - name: bird
      restartPolicy: Always
      {{- include "sidelane.image" $root | nindent 6 }}
      command: [sidelane, bird]
      resources: {{- include "sidelane.guaranteed" $b.sidecarResources | nindent 8 }}
      {{- include "sidelane.rootWith" (list "NET_ADMIN" "NET_BIND_SERVICE" "NET_RAW") | nindent 6 }}
      volumeMounts:
        - {name: sockets, mountPath: /run/sidelane}
    {{- end }}
  containers:
    - name: dataplane
      {{- include "sidelane.image" $root | nindent 6 }}
      command:
        - sidelane
        - run
        - --config=/etc/sidelane/sidelane.yaml
        - --state-dir=/var/lib/sidelane
        - --socket-group=65532
        - --metrics=:9464
        {{- with $b.log }}
        - --log={{ . }}
        {{- end }}
      env: [{name: SIDELANE_LOG_FORMAT, value: {{ $root.Values.logs.format }}}]
      ports:
        - {name: metrics, containerPort: 9464}
        {{- if $b.sync }}
        - {name: sync, containerPort: 7946}
        {{- end }}
      startupProbe:
        httpGet: {path: /livez, port: metrics}
        periodSeconds: 1
        failureThreshold: 180
      livenessProbe:
        httpGet: {path: /livez, port: metrics}
        periodSeconds: 5
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {path: /readyz, port: metrics}
        periodSeconds: 1
        timeoutSeconds: 5
      resources: {{- include "sidelane.guaranteed" $limits | nindent 8 }}
      {{- if $b.privileged }}
      securityContext:
        privileged: true
        runAsUser: 0
        runAsGroup: 65532
        readOnlyRootFilesystem: true
      {{- else }}
      {{- $capabilities := concat (list "IPC_LOCK" "NET_ADMIN" "NET_RAW" "SYS_NICE") $b.extraCapabilities }}
      {{- include "sidelane.rootWith" (uniq $capabilities) | nindent 6 }}
      {{- end }}
      volumeMounts:
        - {name: config, mountPath: /etc/sidelane, readOnly: true}
        - {name: sockets, mountPath: /run/sidelane}
        - {name: state, mountPath: /var/lib/sidelane}
        {{- if $b.sync }}
        - {name: sync, mountPath: /etc/sidelane-sync, readOnly: true}
        {{- end }}
        {{- if and $b.bgp (not $b.privileged) }}
        - {name: tun, mountPath: /dev/net/tun}
        {{- end }}
        {{- if $bgpSecrets }}
        - {name: bgp, mountPath: /etc/sidelane-bgp, readOnly: true}
        {{- end }}
        {{- with $b.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - {name: config, emptyDir: {medium: Memory}}
    - {name: sockets, emptyDir: {medium: Memory}}
    - {name: state, emptyDir: {medium: {{ $medium }}}}
    - name: token
      projected:
        sources:
          - serviceAccountToken: {path: token}
          - configMap: {name: kube-root-ca.crt}
          - downwardAPI:
              items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
    {{- if $fetchesKey }}
    - {name: sync, emptyDir: {medium: Memory}}
    {{- else if $b.sync }}
    - {name: sync, secret: {secretName: {{ quote $b.syncSecret }}, defaultMode: 256}}
    {{- end }}
    {{- if and $b.bgp (not $b.privileged) }}
    - {name: tun, hostPath: {path: /dev/net/tun, type: CharDevice}}
    {{- end }}
    {{- with $bgpSecrets }}
    - name: bgp
      projected:
        defaultMode: 256
        sources:
          {{- range . }}
          # One that is missing keeps only its own sessions down.
          - secret: {name: {{ quote . }}, optional: true, items: [{key: password, path: {{ print . "/password" | quote }}}]}
          {{- end }}
    {{- end }}
    {{- with $b.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "sidelane.ownPod" -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: POD_NAMESPACE
  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
{{- end }}

{{/* Only a pod whose every container asks for its limits can get CPUs of its own. */}}
{{- define "sidelane.guaranteed" -}}
{{- toYaml (dict "limits" . "requests" .) }}
{{- end }}

{{/* Kubernetes gives capabilities to root alone. Takes their list. */}}
{{- define "sidelane.rootWith" -}}
securityContext:
  runAsUser: 0
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL], add: [{{ join ", " . }}]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
