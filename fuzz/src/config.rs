//! Any file is refused with a remedy, or else the engine takes it and it reads back the same.

use sidelane_api::load;
use sidelane_engine::{Attachment, Balancer, Settings, Time};

pub fn run(content: &[u8]) {
    let config = match load::bytes("input", content) {
        Ok(config) => config,
        Err(error) => {
            assert!(error.to_string().starts_with("error: input"));
            assert!(error.problems().iter().all(|located| !located.problem.remedy.is_empty()));
            return;
        }
    };
    let json = serde_json::to_vec(&config).unwrap();
    // Escapes can put characters into a name that are cleaned out of a file's own text.
    if json.is_ascii() && !json.contains(&0x7f) {
        assert_eq!(load::bytes("json", &json).unwrap(), config);
    }

    let untagged = config.networks.first().map(|network| network.name.clone());
    let attachment = Attachment::Replay { untagged };
    let mut balancer =
        Balancer::new(Settings { hash_seed: 0, connections: 1, attachment }).unwrap();
    balancer.replace(config.networks, config.services, Time::from_millis(0)).unwrap();
}
