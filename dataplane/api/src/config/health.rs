//! A service's health check, and its defaults.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ProbeProtocol, Protocol, ServicePort, Span};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HealthCheck {
    /// The kind of probe: `arp` (NDP for IPv6), `ping`, `tcp` or `sctp`.
    pub protocol: ProbeProtocol,
    /// The port at the backend. `target_port` is not applied to it. Default: where the service's
    /// first port of that protocol leads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The time between probes, from `50ms` to `1h`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interval: Option<Span>,
    /// How long to wait for an answer, from `20ms` to the interval. Default: the interval, but at
    /// most `2s`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// The most that is added, at random, to each interval. Default: a tenth of the interval.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jitter: Option<Span>,
    /// The answers in a row after which a failing backend passes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rise: Option<u8>,
    /// The failures in a row after which a backend fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fall: Option<u8>,
    /// If fewer backends than this pass, BGP withdraws the service's VIPs. With 0 it never does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_ready: Option<u32>,
}

impl HealthCheck {
    pub fn interval(&self) -> Duration {
        self.interval.map_or(Duration::from_secs(1), |span| span.0)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(self.interval().min(Duration::from_secs(2)), |span| span.0)
    }

    pub fn jitter(&self) -> Duration {
        self.jitter.map_or(self.interval() / 10, |span| span.0)
    }

    pub fn rise(&self) -> u8 {
        self.rise.unwrap_or(2)
    }

    pub fn fall(&self) -> u8 {
        self.fall.unwrap_or(3)
    }

    pub fn min_ready(&self) -> u32 {
        self.min_ready.unwrap_or(1)
    }

    /// The protocol of the probes, if they go to a port.
    pub fn transport(&self) -> Option<Protocol> {
        match self.protocol {
            ProbeProtocol::Arp | ProbeProtocol::Ping => None,
            ProbeProtocol::Tcp => Some(Protocol::Tcp),
            ProbeProtocol::Sctp => Some(Protocol::Sctp),
        }
    }

    /// The service's port that is checked if `port` is absent. Of a range, nobody knows which
    /// ports are open.
    pub fn default_port(&self, ports: &[ServicePort]) -> Option<u16> {
        let mut alike = ports.iter().filter(|port| Some(port.protocol) == self.transport());
        let is_definite =
            |port: &&ServicePort| port.port.first == port.port.last || port.target_port.is_some();
        alike.find(is_definite).map(|port| port.port.first)
    }
}
