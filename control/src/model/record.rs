//! What the controller has decided for a Service, and must not decide otherwise later.
//!
//! It is JSON in the message of the condition `sidelane.io/Record`, because only controllers can
//! write a status, and `status.loadBalancer` holds neither the network nor external IPs.

use std::fmt;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use serde::{Deserialize, Serialize};
use sidelane_api::config::Mode;

use super::{items, joined, keys};

/// Fields may be added; any other change needs a new version.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Grant>,
    /// The default mode that release 0.1 gave it, or that its first SCTP pods called for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept_mode: Option<Mode>,
    /// Whether release 0.1 wrote the status, so that `kept_mode` is yet to be settled.
    #[serde(skip)]
    pub is_inherited: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub network: String,
    pub addresses: Vec<IpAddr>,
}

impl Record {
    pub fn new(grant: Option<Grant>, kept_mode: Option<Mode>) -> Self {
        Self { version: VERSION, grant, kept_mode, is_inherited: false }
    }

    pub fn read(conditions: &[Condition]) -> Self {
        let find = |kind| conditions.iter().find(|it| it.type_ == kind);
        let data = find(keys::RECORD).and_then(|it| serde_json::from_str::<Self>(&it.message).ok());
        let mut record = data.filter(|it| it.version == VERSION).unwrap_or_else(|| Self {
            is_inherited: find(keys::VALID).is_some(),
            ..Self::new(None, None)
        });
        // Release 0.1 has only the sentence. We write both at once, so where they differ, its
        // controller has led since.
        let sentence = find(keys::GRANTED).filter(|it| it.reason == Grant::REASON);
        record.grant = sentence.and_then(|it| Grant::parse(&it.message)).or(record.grant);
        record
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("its keys are strings")
    }
}

impl Grant {
    /// The reason of the condition `sidelane.io/AddressesGranted`.
    pub const REASON: &str = "FromPool";

    fn parse(message: &str) -> Option<Self> {
        let (network, list) = message.strip_prefix("ServiceNetwork ")?.split_once(" grants ")?;
        let addresses = items(list).map(|item| item.parse().ok()).collect::<Option<_>>()?;
        Some(Self { network: network.into(), addresses })
    }
}

/// The message of that condition. Agents of release 0.1 read it during an upgrade.
impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServiceNetwork {} grants {}", self.network, joined(&self.addresses))
    }
}
