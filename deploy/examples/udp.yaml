# A UDP server may listen on all addresses or bind the VIP. Either way it sees the client's address,
# and its answers go straight to the client, from the VIP.
apiVersion: v1
kind: Service
metadata:
  name: sip
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=sip
spec:
  ports: [{name: sip, port: 5060, protocol: UDP}]
