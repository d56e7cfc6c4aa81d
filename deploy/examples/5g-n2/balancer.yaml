# Written by deploy/generate from deploy/examples/5g-n2/values.yaml.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sidelane-balancer-n2
  namespace: "sidelane-system"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {sidelane.io/balancer: "n2"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sidelane-balancer-n2
  namespace: "sidelane-system"
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  minReadySeconds: 2
  selector:
    matchLabels: {sidelane.io/balancer: "n2"}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sidelane-balancer
        sidelane.io/balancer: "n2"
      annotations:
        k8s.v1.cni.cncf.io/networks: "[{\"interface\":\"sidelane1\",\"name\":\"n2-a\",\"namespace\":\"sidelane-system\"},{\"interface\":\"sidelane2\",\"name\":\"n2-b\",\"namespace\":\"sidelane-system\"},{\"interface\":\"sidelane3\",\"name\":\"core-a\",\"namespace\":\"sidelane-system\"},{\"interface\":\"sidelane4\",\"name\":\"core-b\",\"namespace\":\"sidelane-system\"}]"
        kubectl.kubernetes.io/default-container: dataplane
    spec:
      serviceAccountName: sidelane-agent
      # The dataplane, which reads untrusted packets, gets no token.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - labelSelector:
                matchLabels:
                  sidelane.io/balancer: n2
              topologyKey: kubernetes.io/hostname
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
            - --network=n2-a
            - --port=n2-a=net1
            - --network=n2-b
            - --port=n2-b=net2
            - --network=core-a
            - --port=core-a=net3
            - --network=core-b
            - --port=core-b=net4
            - --addresses-from=/etc/sidelane/addresses.json
            - --metrics=:9465
            - --peer-selector=sidelane.io/balancer=n2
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
              cpu: 3
              hugepages-2Mi: 1Gi
              intel.com/path_a_vfio: 2
              intel.com/path_b_vfio: 2
              memory: 512Mi
            requests:
              cpu: 3
              hugepages-2Mi: 1Gi
              intel.com/path_a_vfio: 2
              intel.com/path_b_vfio: 2
              memory: 512Mi
          securityContext:
            privileged: true
            runAsUser: 0
            runAsGroup: 65532
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/sidelane, readOnly: true}
            - {name: sockets, mountPath: /run/sidelane}
            - {name: state, mountPath: /var/lib/sidelane}
            - {name: sync, mountPath: /etc/sidelane-sync, readOnly: true}
      volumes:
        - {name: config, emptyDir: {medium: Memory}}
        - {name: sockets, emptyDir: {medium: Memory}}
        - {name: state, emptyDir: {medium: HugePages-2Mi}}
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
  name: "core-a"
spec:
  attachments:
  - telco/core-a
  - sidelane-system/core-a
  gatewayAddresses:
  - 10.11.0.254
  natPools:
  - 10.11.0.240/30
  podSubnets:
  - 10.11.0.0/24
---
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata:
  name: "core-b"
spec:
  attachments:
  - telco/core-b
  - sidelane-system/core-b
  gatewayAddresses:
  - 10.12.0.254
  natPools:
  - 10.12.0.240/30
  podSubnets:
  - 10.12.0.0/24
---
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata:
  name: "n2-a"
spec:
  attachments:
  - sidelane-system/n2-a
  backendNetworks:
  - core-a
  routes:
  - to: 172.16.0.0/16
    via: 10.1.0.1
  vipPools:
  - 10.1.0.192/28
---
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata:
  name: "n2-b"
spec:
  attachments:
  - sidelane-system/n2-b
  backendNetworks:
  - core-b
  routes:
  - to: 172.17.0.0/16
    via: 10.2.0.1
  vipPools:
  - 10.2.0.192/28
