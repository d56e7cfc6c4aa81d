//! `host`: the node role's set-up of one backend, from flags.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use sidelane_api::config::{Mode, PortRange, Prefix, Protocol, Route};
use tracing::{info, warn};

use crate::cli::InvalidInput;
use crate::model::{has_family, is_routable};
use crate::setup::{self, Failure, HostedVip, Journal, LAST_ROUTED_PORT, Outcome};

#[derive(clap::Args)]
pub struct Options {
    /// The VIPs to take traffic for. Those of earlier runs stay as they are, unless named again
    #[arg(long, required_unless_present = "undo", value_name = "[INTERFACE=]ADDRESS")]
    #[arg(value_parser = vip, value_delimiter = ',', num_args = 1..)]
    vip: Vec<(Option<String>, IpAddr)>,
    /// The interface on the balancer's network, for the VIPs that name none
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// dsr, ipip, gre, gue or dnat; with --egress also full-nat
    #[arg(long, default_value_t = Mode::Dsr)]
    mode: Mode,
    /// A route for replies, beyond those that the interface has; repeatable
    #[arg(long, value_parser = route, value_name = "PREFIX[=GATEWAY]")]
    route: Vec<Route>,
    /// With two arms, the balancer's gateway address, through which replies go; one for each family
    /// and interface
    #[arg(long, value_parser = gateway, value_delimiter = ',', value_name = "ADDRESS")]
    gateway: Vec<IpAddr>,
    /// Peers to reach from the VIP, through a gateway address; repeatable [default: --gateway]
    #[arg(long, value_parser = route, value_delimiter = ',', value_name = "PREFIX[=GATEWAY]")]
    egress: Vec<Route>,
    /// Ports that the server listens on, such as tcp/8080 or udp/5000-5999: all of them for dnat,
    /// and else those of UDP servers that do not bind the VIP; repeatable
    #[arg(long, value_parser = port, value_delimiter = ',', value_name = "PROTOCOL/PORTS")]
    port: Vec<(Protocol, PortRange)>,
    /// Where to record the changes, for the next run
    #[arg(long, value_name = "DIR", default_value = "/run/sidelane/host")]
    state_dir: PathBuf,
    /// Undoes the set-up of the VIPs that are named, or else of all
    #[arg(long, conflicts_with_all = ["mode", "route", "gateway", "egress", "port"])]
    undo: bool,
}

pub fn run(options: Options) -> anyhow::Result<()> {
    check(&options).map_err(InvalidInput)?;
    let (mut journal, _turn) = journal(&options.state_dir)?;
    let former = journal.vips();
    let is_named = |vip| options.vip.is_empty() || options.vip.iter().any(|it| it.1 == vip);
    let mut vips: Vec<_> = former.iter().filter(|it| !is_named(it.vip)).cloned().collect();
    let kept = vips.len();
    if !options.undo {
        vips.extend(options.vip.iter().map(|(interface, vip)| HostedVip {
            vip: *vip,
            interface: interface.clone().or(options.interface.clone()).unwrap_or_default(),
            mode: options.mode,
            routes: options.route.clone(),
            ports: options.port.clone(),
            gateways: options.gateway.clone(),
            egress: options.egress.clone(),
        }));
    }
    // A slip in the flags must not undo a set-up that works.
    let setups: Vec<_> = vips[kept..].iter().map(HostedVip::setup).collect();
    setup::rehearse(&setups)?.map_err(|failure: Failure| InvalidInput(failure.to_string()))?;
    for (at, outcome) in set_up(&vips, &mut journal)?.into_iter().enumerate() {
        match outcome {
            Ok(None) => info!("set up for {} in mode {}", vips[at].vip, vips[at].mode),
            Ok(Some(lack)) => warn!("set up for {}, but {lack}", vips[at].vip),
            Err(failure) if at < kept => {
                warn!("{}, of an earlier run, is not set up: {failure}", vips[at].vip);
            }
            Err(failure) => {
                set_up(&former, &mut journal)?;
                return Err(failure.into());
            }
        }
    }
    if options.mode == Mode::Dnat && options.port.iter().any(|it| it.1.last > LAST_ROUTED_PORT) {
        warn!("port 65535 is left out, since no routing rule can name it");
    }
    Ok(())
}

fn set_up(vips: &[HostedVip], journal: &mut Journal) -> anyhow::Result<Vec<Outcome>> {
    journal.set_vips(vips);
    setup::converge(&vips.iter().map(HostedVip::setup).collect::<Vec<_>>(), journal)
}

fn check(options: &Options) -> Result<(), String> {
    if options.undo {
        return match (&options.interface, options.vip.is_empty()) {
            (Some(_), true) => Err("--undo goes by VIP; add --vip, or remove --interface".into()),
            _ => Ok(()),
        };
    }
    if options.interface.is_none() && options.vip.iter().any(|(interface, _)| interface.is_none()) {
        return Err("name the interface on the balancer's network, as in --interface net1".into());
    }
    if let Some(Route { to, .. }) =
        options.egress.iter().find(|it| it.via.is_none() && options.gateway.is_empty())
    {
        return Err(format!(
            "--egress {to} needs the balancer's gateway address; write {to}=GATEWAY, or with two \
             arms add --gateway"
        ));
    }
    let mut next_hops =
        options.egress.iter().filter_map(|it| it.via).chain(options.gateway.clone());
    if let Some(vip) = next_hops.find(|hop| options.vip.iter().any(|(_, vip)| vip == hop))
        && !options.mode.is_nat()
    {
        return Err(format!(
            "{vip} becomes this machine's own address, so it cannot be a gateway; give one of the \
             network's gateway_addresses"
        ));
    }
    match (options.mode, options.port.is_empty()) {
        (Mode::FullNat, _) if options.egress.is_empty() => {
            Err("mode full-nat needs nothing of a backend; do not run this".into())
        }
        (Mode::FullNat, false) => Err("mode full-nat routes no replies; remove --port".into()),
        (Mode::Dnat, true) => {
            Err("mode dnat routes replies by their port; add --port tcp/8080".into())
        }
        (Mode::Dnat, false) => Ok(()),
        _ if options.port.iter().all(|(protocol, _)| *protocol == Protocol::Udp) => Ok(()),
        (mode, _) => Err(format!("mode {mode} takes every port; keep --port only for UDP")),
    }
}

/// With the lock by which runs take turns, as those of several units at boot must.
fn journal(directory: &Path) -> anyhow::Result<(Journal, Option<fs::File>)> {
    let inode =
        fs::metadata("/proc/thread-self/ns/net").context("cannot read /proc; mount it")?.ino();
    let path = match fs::create_dir_all(directory) {
        Ok(()) => Some(directory.join(format!("netns-{inode}.json"))),
        // An init container's changes end with its pod, and its files are often read-only.
        Err(error) => {
            let directory = directory.display();
            warn!("cannot create {directory}: {error}; to be able to undo this, set --state-dir");
            None
        }
    };
    let lock = || fs::File::open(directory).and_then(|file| file.lock().map(|()| file));
    let turn = path.is_some().then(lock).transpose().with_context(|| {
        format!("cannot lock {} (name another --state-dir)", directory.display())
    })?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Ok((Journal::open(path, format!("{} {inode}", boot.trim()))?, turn))
}

fn vip(text: &str) -> Result<(Option<String>, IpAddr), &'static str> {
    let (interface, address) =
        text.split_once('=').map_or((None, text), |(name, rest)| (Some(name.into()), rest));
    let address = address.parse().ok().filter(|&address| is_routable(address));
    Ok((interface, address.ok_or("that cannot be a VIP; give a unicast address like 192.0.2.10")?))
}

fn gateway(text: &str) -> Result<IpAddr, &'static str> {
    let is_unicast = |it: &IpAddr| !(it.is_unspecified() || it.is_loopback() || it.is_multicast());
    text.parse().ok().filter(is_unicast).ok_or("give a unicast address like 10.1.0.254")
}

fn route(text: &str) -> Result<Route, &'static str> {
    const FORM: &str = "write it like 0.0.0.0/0=10.1.0.1, with a gateway of the prefix's family";
    let (to, via) = text.split_once('=').map_or((text, None), |(to, via)| (to, Some(via)));
    let to = to.parse::<Prefix>().map_err(|_| FORM)?.0.trunc();
    let via = via.map(str::parse).transpose().map_err(|_| FORM)?;
    via.is_none_or(|via| has_family([via], to.addr())).then_some(Route { to, via }).ok_or(FORM)
}

fn port(text: &str) -> Result<(Protocol, PortRange), String> {
    const FORM: &str = "write it like tcp/8080, udp/5000-5999 or udp/any";
    let (protocol, ports) = text.split_once('/').ok_or(FORM)?;
    let ports: PortRange = ports.parse()?;
    if ports.first > LAST_ROUTED_PORT {
        return Err("no routing rule can name port 65535; use another".into());
    }
    Ok((protocol.parse()?, ports))
}
