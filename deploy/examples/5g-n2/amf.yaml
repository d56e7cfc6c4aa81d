# One Service a path. The group sends both paths of an association to one AMF.
# The AMF listens on all addresses, and the balancer tells base stations only of the VIPs.
apiVersion: v1
kind: Service
metadata:
  name: amf-a
  namespace: telco
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: core-a
    sidelane.io/vip-network: n2-a
    sidelane.io/selector: app=amf
    sidelane.io/vips: 10.1.0.200
    sidelane.io/association-group: amf
spec:
  type: LoadBalancer
  loadBalancerClass: sidelane.io/lb
  allocateLoadBalancerNodePorts: false
  ports: [{name: n2, port: 38412, protocol: SCTP}]
---
apiVersion: v1
kind: Service
metadata:
  name: amf-b
  namespace: telco
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: core-b
    sidelane.io/vip-network: n2-b
    sidelane.io/selector: app=amf
    sidelane.io/vips: 10.2.0.200
    sidelane.io/association-group: amf
spec:
  type: LoadBalancer
  loadBalancerClass: sidelane.io/lb
  allocateLoadBalancerNodePorts: false
  ports: [{name: n2, port: 38412, protocol: SCTP}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: amf, namespace: telco}
spec:
  replicas: 3
  selector:
    matchLabels: {app: amf}
  template:
    metadata:
      labels: {app: amf}
      annotations:
        k8s.v1.cni.cncf.io/networks: core-a,core-b
    spec:
      containers:
        # In place of your AMF.
        - name: amf
          image: busybox:1
          command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
          resources:
            limits: {intel.com/path_a_netdevice: 1, intel.com/path_b_netdevice: 1}
