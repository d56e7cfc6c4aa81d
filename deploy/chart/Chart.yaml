apiVersion: v2
name: sidelane
description: Kubernetes Services for secondary networks, with a DPDK load balancer
type: application
version: 0.1.0
appVersion: 0.1.0
# Sidecar containers, and `sleep` as a lifecycle hook.
kubeVersion: ">=1.30.0-0"
keywords: [multus, sr-iov, dpdk, load-balancer, sctp]
