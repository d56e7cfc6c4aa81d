//! Writes BIRD's configuration. Its symbols are made of hashes and addresses: a name that a user
//! chose appears only in a description, with all that BIRD could take for syntax escaped.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, Ipv4Addr};

use sidelane_api::config::{Bgp, BgpPeer, Community, IpNet, Network};
use sidelane_engine::election::Speaker;

use super::passwords::Passwords;
use super::tap;

/// The missed BFD packets that end a session.
const BFD_MULTIPLIER: u32 = 5;
const LONGEST_DESCRIPTION: usize = 100;
/// The routes that are taken from one router, in each family. All are read again at each change.
pub const MOST_LEARNED: usize = 20_000;
/// Asks a router to keep our routes while BIRD restarts.
pub const GRACEFUL: &str = "graceful restart on;";

const PREAMBLE: &str = "\
# Written by sidelane, which replaces it whenever its networks or VIPs change.
log stderr { info, remote, warning, error, auth, fatal, bug };
timeformat protocol \"%T\";
# Required, though every session has its own.
router id 0.0.0.1;
protocol device { }
# After a restart, a router that is down must not hold up the routes to the others.
graceful restart wait 5;
";

pub struct BirdConfig<'a> {
    pub speakers: &'a [Speaker],
    pub passwords: &'a Passwords,
}

impl Display for BirdConfig<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(PREAMBLE)?;
        let speakers = self.speakers.iter().filter_map(|it| Some((it, it.network.bgp.as_ref()?)));
        if speakers.clone().any(|(_, bgp)| bgp.peers.iter().any(|peer| peer.bfd)) {
            f.write_str("protocol bfd { }\n")?;
        }
        for (speaker, bgp) in speakers {
            let tap = tap::name(&speaker.network);
            for ipv4 in [true, false] {
                routes(speaker, &tap, ipv4, f)?;
            }
            for peer in bgp.peers.iter().filter(|peer| !self.passwords.lacks(peer)) {
                session(speaker, bgp, peer, self.passwords.of(peer), &tap, f)?;
            }
        }
        Ok(())
    }
}

fn routes(speaker: &Speaker, tap: &str, ipv4: bool, f: &mut Formatter<'_>) -> fmt::Result {
    let (family, table) = (channel(ipv4), table(tap, ipv4));
    writeln!(f, "\n{family} table {table};")?;
    writeln!(f, "protocol static {table}_routes {{")?;
    writeln!(f, "  {family} {{ table {table}; }};")?;
    for &address in speaker.routes.iter().filter(|address| address.is_ipv4() == ipv4) {
        // Only BGP ever sees these routes, and it puts in its own next hop.
        writeln!(f, "  route {} unreachable;", IpNet::from(address))?;
    }
    writeln!(f, "}}")
}

fn session(
    speaker: &Speaker,
    bgp: &Bgp,
    peer: &BgpPeer,
    password: Option<&str>,
    tap: &str,
    f: &mut Formatter<'_>,
) -> fmt::Result {
    let (network, address) = (&speaker.network, peer.address);
    let beside = network.addresses.iter().find(|own| own.contains(&address)).map(IpNet::addr);
    let Some(source) = beside.or(own_address(network, address.is_ipv4())) else { return Ok(()) };
    writeln!(f, "\nprotocol bgp {} {{", session_name(tap, address))?;
    writeln!(f, "  description \"network {}\";", escaped(&network.name))?;
    writeln!(f, "  router id {};", router_id(network, bgp))?;
    writeln!(f, "  local {source} as {};", bgp.local_asn)?;
    writeln!(f, "  neighbor {address} as {};", peer.asn)?;
    match beside {
        Some(_) => writeln!(f, "  direct;\n  interface \"{tap}\";")?,
        None => writeln!(f, "  multihop;")?,
    }
    writeln!(f, "  hold time {};", bgp.hold_time().as_secs())?;
    if let Some(password) = password {
        writeln!(f, "  password \"{password}\";")?;
    }
    graceful_restart(bgp, peer, f)?;
    // BIRD's own waits run to minutes.
    writeln!(f, "  connect delay time 1;\n  connect retry time 2;\n  error wait time 1, 4;")?;
    if peer.bfd {
        let interval = bgp.bfd_interval().as_millis();
        writeln!(f, "  bfd {{ interval {interval} ms; multiplier {BFD_MULTIPLIER}; }};")?;
    }
    for ipv4 in [true, false].into_iter().filter(|&ipv4| carries(network, address, ipv4)) {
        let own = if address.is_ipv4() == ipv4 { Some(source) } else { own_address(network, ipv4) };
        let (Some(next_hop), family) = (own, channel(ipv4)) else { continue };
        writeln!(f, "  {family} {{\n    table {};", table(tap, ipv4))?;
        import(bgp, peer, f)?;
        export(bgp, peer, f)?;
        if is_link_local(next_hop) {
            writeln!(f, "    next hop self;\n  }};")?;
        } else {
            writeln!(f, "    next hop address {next_hop};\n  }};")?;
        }
    }
    writeln!(f, "}}")
}

/// A router keeps our routes only if the connection closes, as it does when BIRD alone dies. A dead
/// balancer falls silent instead. But some routers take the loss of BFD for a restart too, and BFD
/// ends with BIRD anyway, so with BFD they are not asked to.
fn graceful_restart(bgp: &Bgp, peer: &BgpPeer, f: &mut Formatter<'_>) -> fmt::Result {
    match (bgp.graceful_restart, peer.bfd) {
        (Some(false), _) => return writeln!(f, "  graceful restart off;"),
        (None, true) => writeln!(f, "  graceful restart aware;")?,
        _ => {
            writeln!(f, "  {GRACEFUL}\n  graceful restart time {};", bgp.restart_time().as_secs())?
        }
    }
    writeln!(f, "  long lived graceful restart off;")
}

fn import(bgp: &Bgp, peer: &BgpPeer, f: &mut Formatter<'_>) -> fmt::Result {
    if !bgp.learn_routes {
        return writeln!(f, "    import none;");
    }
    // Or BIRD would drop the routes whose next hop is not on the link.
    if peer.asn == bgp.local_asn {
        writeln!(f, "    gateway recursive;")?;
    }
    // To end the session instead would take the VIPs from all replicas at once.
    writeln!(f, "    import all;\n    import limit {MOST_LEARNED} action block;")
}

fn export(bgp: &Bgp, peer: &BgpPeer, f: &mut Formatter<'_>) -> fmt::Result {
    // One router's routes never go to another.
    writeln!(f, "    export filter {{\n      if source != RTS_STATIC then reject;")?;
    for community in &bgp.communities {
        match community {
            Community::Standard(asn, value) => {
                writeln!(f, "      bgp_community.add(({asn}, {value}));")?;
            }
            Community::Large(asn, first, second) => {
                writeln!(f, "      bgp_large_community.add(({asn}, {first}, {second}));")?;
            }
        }
    }
    if let Some(med) = bgp.med {
        writeln!(f, "      bgp_med = {med};")?;
    }
    for _ in (0..bgp.prepend()).filter(|_| peer.asn != bgp.local_asn) {
        writeln!(f, "      bgp_path.prepend({});", bgp.local_asn)?;
    }
    writeln!(f, "      accept;\n    }};")
}

pub fn table(tap: &str, ipv4: bool) -> String {
    format!("{tap}_{}", channel(ipv4))
}

pub fn session_name(tap: &str, peer: IpAddr) -> String {
    format!("{tap}_{}", peer.to_string().replace(['.', ':'], "_"))
}

/// Whether the session with `peer` has a route to `address` to announce.
pub fn announces(speaker: &Speaker, peer: IpAddr, address: IpAddr) -> bool {
    speaker.routes.contains(&address) && carries(&speaker.network, peer, address.is_ipv4())
}

/// A session carries its own family, and the other too if no peer is of that.
pub fn carries(network: &Network, peer: IpAddr, ipv4: bool) -> bool {
    let mut peers = network.bgp.iter().flat_map(|bgp| &bgp.peers);
    own_address(network, ipv4).is_some()
        && (peer.is_ipv4() == ipv4 || peers.all(|other| other.address.is_ipv4() != ipv4))
}

fn channel(ipv4: bool) -> &'static str {
    if ipv4 { "ipv4" } else { "ipv6" }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

fn own_address(network: &Network, ipv4: bool) -> Option<IpAddr> {
    let own = network.addresses.iter().map(IpNet::addr).filter(|own| own.is_ipv4() == ipv4);
    own.min_by_key(|&own| is_link_local(own))
}

fn router_id(network: &Network, bgp: &Bgp) -> Ipv4Addr {
    bgp.router_id.unwrap_or_else(|| match own_address(network, true) {
        Some(IpAddr::V4(own)) => own,
        _ => Ipv4Addr::from_bits(tap::digest(network).max(1)),
    })
}

/// As in a URL.
fn escaped(name: &str) -> String {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"-_./ ".contains(&byte) => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    name.bytes().take(LONGEST_DESCRIPTION).map(escape).collect()
}
