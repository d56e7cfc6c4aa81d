# SCTP with direct return. A server that listens on all addresses needs none of this: without the
# mode and the init container, it gets full-nat.
#
# An SCTP server advertises the addresses that it binds, so under DSR it must bind the VIP and
# nothing else. The init container puts the VIP there before the server starts.
apiVersion: v1
kind: Service
metadata:
  name: amf
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=amf
    sidelane.io/vips: 10.1.0.210
    sidelane.io/mode: dsr
spec:
  type: LoadBalancer
  loadBalancerClass: sidelane.io/lb
  ports: [{name: n2, port: 38412, protocol: SCTP}]
---
apiVersion: v1
kind: Pod
metadata:
  name: amf-0
  labels: {app: amf}
  annotations:
    k8s.v1.cni.cncf.io/networks: lan
    sidelane.io/backend-setup: self
spec:
  initContainers:
    - name: vip
      image: localhost/sidelane:0.1.0
      command: [sidelane-control, host, --vip, 10.1.0.210, --interface, net1]
      # NET_ADMIN is enough where the pod's sysctls already set arp_ignore and arp_announce.
      securityContext: {privileged: true, runAsUser: 0}
  containers:
    # In place of your server, which binds 10.1.0.210.
    - name: amf
      image: busybox:1
      command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
