# Written by deploy/generate from deploy/examples/macvlan/values.yaml.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sidelane-balancer-lan
  namespace: "sidelane-system"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {sidelane.io/balancer: "lan"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidelane-balancer-lan
  namespace: "sidelane-system"
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  minReadySeconds: 2
  selector:
    matchLabels: {sidelane.io/balancer: "lan"}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sidelane-balancer
        sidelane.io/balancer: "lan"
      annotations:
        k8s.v1.cni.cncf.io/networks: "[{\"interface\":\"sidelane1\",\"name\":\"lan\",\"namespace\":\"default\"}]"
        kubectl.kubernetes.io/default-container: dataplane
    spec:
      serviceAccountName: sidelane-agent
      # The dataplane, which reads untrusted packets, gets no token.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - podAffinityTerm:
                labelSelector:
                  matchLabels:
                    sidelane.io/balancer: lan
                topologyKey: kubernetes.io/hostname
              weight: 100
      initContainers:
        - name: configure
          image: "localhost/sidelane:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - sidelane-control
            - configure
            - --settings
            - "{\"sync\":{\"listen\":\"[::]:7946\",\"secret_file\":\"/etc/sidelane-sync/key\"}}"
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: SIDELANE_LOG_FORMAT, value: text}
          resources:
            limits:
              cpu: 200m
              memory: 256Mi
            requests:
              cpu: 200m
              memory: 256Mi
          securityContext:
            runAsUser: 0
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/sidelane}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        # As sidecars, these run on until the dataplane has handed its traffic over.
        - name: agent
          restartPolicy: Always
          image: "localhost/sidelane:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - sidelane-control
            - agent
            - --network=lan
            - --port=lan=net1
            - --addresses-from=/etc/sidelane/addresses.json
            - --metrics=:9465
            - --peer-selector=sidelane.io/balancer=lan
          ports: [{name: agent-metrics, containerPort: 9465}]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: SIDELANE_LOG_FORMAT, value: text}
          resources:
            limits:
              cpu: 200m
              memory: 256Mi
            requests:
              cpu: 200m
              memory: 256Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/sidelane, readOnly: true}
            - {name: sockets, mountPath: /run/sidelane, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      containers:
        - name: dataplane
          image: "localhost/sidelane:0.1.0"
          imagePullPolicy: IfNotPresent
          command:
            - sidelane
            - run
            - --config=/etc/sidelane/sidelane.yaml
            - --state-dir=/var/lib/sidelane
            - --socket-group=65532
            - --metrics=:9464
          env: [{name: SIDELANE_LOG_FORMAT, value: text}]
          ports:
            - {name: metrics, containerPort: 9464}
            - {name: sync, containerPort: 7946}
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
          resources:
            limits:
              cpu: 1
              memory: 512Mi
            requests:
              cpu: 1
              memory: 512Mi
          securityContext:
            runAsUser: 0
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [IPC_LOCK, NET_ADMIN, NET_RAW, SYS_NICE]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/sidelane, readOnly: true}
            - {name: sockets, mountPath: /run/sidelane}
            - {name: state, mountPath: /var/lib/sidelane}
            - {name: sync, mountPath: /etc/sidelane-sync, readOnly: true}
      volumes:
        - {name: config, emptyDir: {medium: Memory}}
        - {name: sockets, emptyDir: {medium: Memory}}
        - {name: state, emptyDir: {medium: Memory}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
        - {name: sync, secret: {secretName: "sidelane-sync", defaultMode: 256}}
---
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata:
  name: "lan"
spec:
  attachments:
  - default/lan
  podSubnets:
  - 10.1.0.0/24
  vipPools:
  - 10.1.0.192/27
