//! Where a cluster's primary network may be. Nothing tells its exact ranges, so they are guessed
//! from a few of its addresses, the landmarks.

use std::net::IpAddr;

use ipnet::IpNet;

const PRIVATE: [&str; 5] =
    ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];

fn private() -> impl Iterator<Item = IpNet> {
    PRIVATE.iter().map(|text| text.parse().expect("it is a constant"))
}

/// As large as the usual ranges of Services and pods.
pub fn around(landmark: IpAddr) -> IpNet {
    let length = match landmark {
        IpAddr::V4(_) if private().any(|range| range.contains(&landmark)) => 12,
        IpAddr::V4(_) => 16,
        IpAddr::V6(_) => 48,
    };
    IpNet::new_assert(landmark, length).trunc()
}

/// Where its pods, Services and nodes may be.
pub fn ranges(landmarks: &[IpAddr]) -> impl Iterator<Item = IpNet> {
    private().chain(landmarks.iter().copied().map(around))
}

/// Whether a prefix has a landmark, and nothing that is sure to be outside the cluster.
pub fn swallows(prefix: IpNet, landmarks: &[IpAddr]) -> bool {
    landmarks.iter().any(|it| prefix.contains(it))
        && ranges(landmarks).any(|range| range.contains(&prefix))
}
