//! Decides who spreads a port's flows over the workers: its device, or the workers themselves.

use sidelane_api::messages::Rss;

use crate::dpdk::RssCoverage;

#[derive(Clone, Copy)]
pub struct RssPolicy {
    pub device: RssCoverage,
    /// The port's `software_rss`.
    pub wish: Option<bool>,
}

impl RssPolicy {
    /// With so many queue pairs in use, which a peer may change.
    pub fn with(self, queues: u16, workers: usize) -> Rss {
        match (self.wish, self.device) {
            _ if workers == 1 || queues == 0 => Rss::None,
            (Some(true), _) => Rss::Software,
            (Some(false), device) if queues == 1 || device == RssCoverage::Nothing => Rss::None,
            (Some(false), _) => Rss::Device,
            (None, _) if usize::from(queues) < workers => Rss::Software,
            (None, RssCoverage::Nothing) => Rss::Software,
            (None, RssCoverage::AllButSctp) => Rss::SoftwareForSctp,
            (None, RssCoverage::Everything) => Rss::Device,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RssCoverage::*;
    use super::*;

    #[test]
    fn workers_make_up_for_exactly_what_the_device_lacks() {
        for (device, wish, queues, workers, rss) in [
            (Everything, None, 4, 4, Rss::Device),
            (Everything, None, 2, 4, Rss::Software),
            (AllButSctp, None, 4, 4, Rss::SoftwareForSctp),
            (AllButSctp, None, 2, 3, Rss::Software),
            (AllButSctp, Some(false), 2, 3, Rss::Device),
            (Nothing, None, 2, 2, Rss::Software),
            (Nothing, Some(false), 2, 2, Rss::None),
            (Everything, Some(true), 2, 2, Rss::Software),
            (Nothing, Some(true), 1, 1, Rss::None),
        ] {
            assert_eq!(RssPolicy { device, wish }.with(queues, workers), rss);
        }
    }
}
