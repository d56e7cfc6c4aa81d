# Traffic that must not leave the caller's rack. The key can be any label of nodes.
apiVersion: v1
kind: Service
metadata:
  name: rack
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=agent
    sidelane.io/locality: require
    sidelane.io/topology-key: example.com/rack
spec:
  ports: [{name: http, port: 80}]
