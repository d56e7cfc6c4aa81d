# A UDP server that listens on all addresses answers from the pod's own, unless it asks the kernel
# which address was asked (IP_PKTINFO). Under DSR its clients would drop such answers, so it uses
# a NAT mode. dnat keeps the client's address; full-nat needs no node role.
apiVersion: v1
kind: Service
metadata:
  name: sip
  labels:
    service.kubernetes.io/service-proxy-name: sidelane
  annotations:
    sidelane.io/network: lan
    sidelane.io/selector: app=sip
    sidelane.io/mode: dnat
spec:
  ports: [{name: sip, port: 5060, protocol: UDP}]
