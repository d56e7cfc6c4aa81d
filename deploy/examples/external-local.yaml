# Clients from outside reach only the pods on the balancer's own node, and a replica on a node
# without one leaves the VIP to the others. The agent must know its node from NODE_NAME.
apiVersion: v1
kind: Service
metadata:
  name: edge
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=agent
spec:
  type: LoadBalancer
  loadBalancerClass: sidelane.io/lb
  externalTrafficPolicy: Local
  ports: [{name: http, port: 80}]
