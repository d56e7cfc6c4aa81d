//! Reads and checks what the `sync` setting refers to: its secret and its peers.

use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use super::Problem;
use crate::config::FlowSync;
use crate::key;

const SHORTEST_SECRET: usize = 16;
const LONGEST_SECRET: usize = 1 << 16;
/// In the configuration, and likewise from an agent.
const MAX_PEERS: usize = 256;

impl FlowSync {
    /// Reads the secret. White space around it doesn't count, since editors add some.
    pub fn secret(&self) -> Result<Vec<u8>, Problem> {
        let path = self.secret_file.display();
        let problem = |cause: String| {
            let remedy = "make one with `head -c 32 /dev/urandom | base64`, and give every replica \
                          the same";
            Problem::new(key!(sync.secret_file), cause, remedy)
        };
        let mut content = Vec::new();
        File::open(&self.secret_file)
            .and_then(|file| file.take(LONGEST_SECRET as u64 + 1).read_to_end(&mut content))
            .map_err(|error| problem(format!("cannot read {path}: {error}")))?;
        match content.trim_ascii() {
            _ if content.len() > LONGEST_SECRET => {
                Err(problem(format!("{path} is too large to be a secret")))
            }
            short if short.len() < SHORTEST_SECRET => Err(problem(format!(
                "the secret in {path} has {} bytes, and fewer than {SHORTEST_SECRET} can be guessed",
                short.len()
            ))),
            secret => Ok(secret.to_vec()),
        }
    }
}

/// A peer's address or name, and its port if it has one.
pub fn host_and_port(peer: &str) -> Option<(String, Option<u16>)> {
    if let Ok(address) = peer.parse::<SocketAddr>() {
        let is_usable = address.port() != 0 && !address.ip().is_unspecified();
        return is_usable.then(|| (address.ip().to_string(), Some(address.port())));
    }
    if let Ok(address) = peer.trim_matches(['[', ']']).parse::<IpAddr>() {
        return (!address.is_unspecified()).then(|| (address.to_string(), None));
    }
    let (name, port) = match peer.split_once(':') {
        Some((name, port)) => (name, Some(port.parse().ok().filter(|&port| port != 0)?)),
        None => (peer, None),
    };
    let is_name = name.contains(|letter: char| letter.is_ascii_alphabetic())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    is_name.then(|| (name.into(), port))
}

/// Checks a list of peers, whose key is `peers`.
pub fn check_peers(peers: &[String]) -> Vec<Problem> {
    if peers.len() > MAX_PEERS {
        let cause = format_args!("{} peers are more than {MAX_PEERS}", peers.len());
        return vec![Problem::new("peers", cause, "list only replicas that serve the same VIPs")];
    }
    let unusable = peers.iter().enumerate().filter(|(_, peer)| host_and_port(peer).is_none());
    let problem = |(index, peer)| {
        Problem::new(
            key!(peers[index]),
            format_args!("{peer:?} is not a replica's address"),
            "write an address or name and a port, as in \"10.9.0.2:7946\" or \"[fd00::2]:7946\"",
        )
    };
    unusable.map(problem).collect()
}
