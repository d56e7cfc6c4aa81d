# A DPDK application has no kernel interface to set up. It accepts the VIP itself, and does not
# answer ARP for it. It answers ARP for its own address, since userspace-cni reports no MAC.
apiVersion: v1
kind: Service
metadata:
  name: upf
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: n3-memif
    sidelane.io/selector: app=upf
    sidelane.io/vips: 10.4.0.200
spec:
  type: LoadBalancer
  loadBalancerClass: sidelane.io/lb
  allocateLoadBalancerNodePorts: false
  ports: [{name: gtp-u, port: 2152, protocol: UDP}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: upf}
spec:
  replicas: 2
  selector:
    matchLabels: {app: upf}
  template:
    metadata:
      labels: {app: upf}
      annotations:
        k8s.v1.cni.cncf.io/networks: n3-memif
    spec:
      containers:
        # In place of your UPF.
        - name: upf
          image: busybox:1
          command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
          volumeMounts: [{name: shared-dir, mountPath: /run/memif}]
      volumes: [{name: shared-dir, hostPath: {path: /run/vpp/n3, type: DirectoryOrCreate}}]
