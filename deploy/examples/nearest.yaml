# The caller's node if that has a ready pod, else its zone, else anywhere.
apiVersion: v1
kind: Service
metadata:
  name: nearest
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=agent
spec:
  trafficDistribution: PreferSameNode
  ports: [{name: http, port: 80}]
