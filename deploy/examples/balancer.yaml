# One balancer for the ServiceNetwork `lan`: the dataplane, and the agent that configures it.
apiVersion: v1
kind: ConfigMap
metadata: {name: balancer-lan, namespace: sidelane-system}
data:
  # The device is the pod's secondary interface, or the PCI address of its VF.
  sidelane.yaml: |
    ports: [{name: uplink, device: net1}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: balancer-lan, namespace: sidelane-system}
spec:
  # Two at once would both answer ARP for the VIPs.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: balancer-lan}
  template:
    metadata:
      labels: {app.kubernetes.io/name: balancer-lan}
      annotations:
        # An attachment to the same link, without IPAM: the address below is the dataplane's.
        k8s.v1.cni.cncf.io/networks: lan-bare
    spec:
      serviceAccountName: sidelane-agent
      containers:
        - name: dataplane
          image: localhost/sidelane:0.1.0
          command: [sidelane, run, --config, /etc/sidelane/sidelane.yaml, --socket, /run/sidelane/sidelane.sock]
          securityContext:
            capabilities: {add: [NET_ADMIN, NET_RAW, IPC_LOCK]}
          volumeMounts:
            - {name: config, mountPath: /etc/sidelane}
            - {name: socket, mountPath: /run/sidelane}
        - name: agent
          image: localhost/sidelane:0.1.0
          command: [sidelane-control, agent, --network, lan, --address, 10.1.0.2/24, --address, "fd00:1::2/64"]
          volumeMounts:
            - {name: socket, mountPath: /run/sidelane}
      volumes:
        - {name: config, configMap: {name: balancer-lan}}
        - {name: socket, emptyDir: {}}
