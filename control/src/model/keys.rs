//! The labels, annotations and condition types that we read and write.

pub const PREFIX: &str = "sidelane.io/";

// On a Service.
pub const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
pub const OUR_PROXY: &str = "sidelane";
pub const OUR_CLASS: &str = "sidelane.io/lb";
pub const NETWORK: &str = "sidelane.io/network";
pub const SELECTOR: &str = "sidelane.io/selector";
pub const INTERFACE: &str = "sidelane.io/interface";
pub const VIPS: &str = "sidelane.io/vips";
pub const VIP_NETWORK: &str = "sidelane.io/vip-network";
pub const EGRESS: &str = "sidelane.io/egress";
pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
pub const MODE: &str = "sidelane.io/mode";
pub const CLUSTER_WEIGHTS: &str = "sidelane.io/cluster-weights";
/// The label by which a Service that we made names its ServiceImport.
pub const IMPORT: &str = "sidelane.io/import";
pub const HEALTH_CHECK: &str = "sidelane.io/health-check";
pub const METALLB_VIPS: [&str; 2] =
    ["metallb.io/loadBalancerIPs", "metallb.universe.tf/loadBalancerIPs"];
pub const MULTUS_NETWORK: &str = "k8s.v1.cni.cncf.io/service-network";
pub const MULTUS_PROXY: &str = "multus-proxy";
pub const DANM_SELECTOR: &str = "danm.io/selector";
pub const DANM_NETWORKS: [&str; 3] =
    ["danm.io/network", "danm.io/tenantNetwork", "danm.io/clusterNetwork"];

// A Service's conditions.
pub const VALID: &str = "sidelane.io/Valid";
pub const READY: &str = "sidelane.io/Ready";
pub const GRANTED: &str = "sidelane.io/AddressesGranted";
pub const RECORD: &str = "sidelane.io/Record";
pub const CONDITIONS: [&str; 4] = [VALID, READY, GRANTED, RECORD];

/// On an agent's Lease: a label that marks it, and the annotation that holds the report.
pub const REPORT: &str = "sidelane.io/report";

// On a pod.
pub const NETWORK_STATUS: [&str; 2] =
    ["k8s.v1.cni.cncf.io/network-status", "k8s.v1.cni.cncf.io/networks-status"];
pub const NETWORK_REQUESTS: &str = "k8s.v1.cni.cncf.io/networks";
pub const WEIGHT: &str = "sidelane.io/weight";
pub const ADDRESSES: &str = "sidelane.io/addresses";
pub const MAC: &str = "sidelane.io/mac";
pub const BACKEND_SETUP: &str = "sidelane.io/backend-setup";
pub const TEIDS: &str = "sidelane.io/teids";
pub const BALANCER: &str = "sidelane.io/balancer";
pub const CONFIGURED: &str = "sidelane.io/configured";

// On a node.
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";

// On a slice.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub const HEADLESS: &str = "service.kubernetes.io/headless";
pub const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
pub const OUR_MANAGER: &str = "sidelane.io";
pub const SLICE_CONTROLLER: &str = "endpointslice-controller.k8s.io";
pub const MIRRORING_CONTROLLER: &str = "endpointslicemirroring-controller.k8s.io";
pub const OWNER: &str = "sidelane.io/owner";

// On an exported or imported slice.
pub const EXPORTED_NAME: &str = "multicluster.kubernetes.io/service-name";
pub const SOURCE_CLUSTER: &str = "multicluster.kubernetes.io/source-cluster";
pub const SOURCE_NAMESPACE: &str = "sidelane.io/source-namespace";
pub const EXPORT_INFO: &str = "sidelane.io/export";

/// On a cluster's Lease in the broker.
pub const INVENTORY: &str = "sidelane.io/inventory";
