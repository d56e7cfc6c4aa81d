# The administrator's part: which attachments are one network, and its VIPs.
apiVersion: sidelane.io/v1alpha1
kind: ServiceNetwork
metadata: {name: lan}
spec:
  attachments: [default/lan]
  vipPools: [10.1.0.192/27, "fd00:1::c0/123"]
  podSubnets: [10.1.0.0/24, "fd00:1::/64"]
