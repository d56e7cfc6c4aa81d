# RDMA cannot pass a balancer, so its pods need only to find each other: the controller is enough.
node: {enabled: false}
