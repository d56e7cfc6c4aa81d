# Metrics go to the agent on the sender's node, and to any other while that one is away. A sender
# keeps one UDP socket for life, so `rehome` brings its flow back when the local agent returns.
apiVersion: v1
kind: Service
metadata:
  name: statsd
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=agent
    sidelane.io/mode: full-nat
    sidelane.io/locality: prefer
    sidelane.io/rehome: "true"
spec:
  ports: [{name: statsd, port: 8125, protocol: UDP}]
