# A client keeps its pod, on both ports, until it has opened no flow for an hour.
apiVersion: v1
kind: Service
metadata:
  name: sticky
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=agent
spec:
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP: {timeoutSeconds: 3600}
  ports: [{name: http, port: 80}, {name: control, port: 8080}]
