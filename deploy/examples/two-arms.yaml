# The administrator's part: the routers' network, and the pods'.
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata: {name: outside}
spec:
  attachments: [sidelane-system/outside]
  vipPools: [192.0.2.64/28, "2001:db8:2::40/124"]
  routes: [{to: 0.0.0.0/0, via: 192.0.2.1}, {to: "::/0", via: "2001:db8:2::1"}]
  backendNetworks: [inside]                        # its Services may have VIPs here
---
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata: {name: inside}
spec:
  attachments: [default/inside, sidelane-system/inside]
  gatewayAddresses: [10.7.0.254, "fd00:7::fe"]     # the pods' next hop
---
# The tenant's part.
apiVersion: v1
kind: Service
metadata:
  name: portal
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: inside            # the pods' attachment
    sidelane.io/vip-network: outside       # the ServiceNetwork of the VIP
    sidelane.io/selector: app=portal
    sidelane.io/egress: 198.51.100.0/24    # peers that the pods reach from the VIP
spec:
  type: LoadBalancer
  loadBalancerClass: sidelane.io/lb
  loadBalancerSourceRanges: [198.51.100.0/24]
  ports: [{name: http, port: 80}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: portal}
spec:
  replicas: 2
  selector:
    matchLabels: {app: portal}
  template:
    metadata:
      labels: {app: portal}
      annotations:
        k8s.v1.cni.cncf.io/networks: inside
    spec:
      readinessGates: [{conditionType: sidelane.io/configured}]
      containers:
        - name: portal
          image: busybox:1
          command: [sh, -c, "trap exit TERM; hostname >/tmp/index.html; httpd -f -h /tmp & wait"]
          readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}
