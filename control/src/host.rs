//! `host`: the node role's set-up of one backend, from flags.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ipnet::IpNet;
use sidelane_api::config::{Mode, Protocol, Route};
use tracing::{info, warn};

use crate::InvalidInput;
use crate::model::{has_family, is_routable, joined};
use crate::setup::{self, Duty, Failure, Journal, Role};

#[derive(clap::Args)]
pub struct Options {
    /// The VIPs to take traffic for. Those of an earlier run that are not named are removed
    #[arg(long, required_unless_present = "undo", value_name = "[INTERFACE=]ADDRESS")]
    #[arg(value_parser = vip, value_delimiter = ',', num_args = 1..)]
    vip: Vec<(Option<String>, IpAddr)>,
    /// The interface on the balancer's network, for the VIPs that name none
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// dsr, ipip, gre, gue or dnat
    #[arg(long, default_value_t = Mode::Dsr)]
    mode: Mode,
    /// A route for replies, beyond those that the interface has; repeatable
    #[arg(long, value_parser = route, value_name = "PREFIX[=GATEWAY]")]
    route: Vec<Route>,
    /// For dnat: a port that the server listens on, such as tcp/8080; repeatable
    #[arg(long, value_parser = port, value_delimiter = ',', value_name = "PROTOCOL/PORT")]
    port: Vec<(Protocol, u16)>,
    /// Where to record the changes, for the next run
    #[arg(long, value_name = "DIR", default_value = "/run/sidelane/host")]
    state_dir: PathBuf,
    /// Undoes the set-up
    #[arg(long, conflicts_with_all = ["vip", "interface", "mode", "route", "port"])]
    undo: bool,
}

pub fn run(options: Options) -> anyhow::Result<()> {
    check(&options).map_err(InvalidInput)?;
    let duty = |(interface, vip): &(Option<String>, IpAddr)| Duty {
        interface: interface.clone().or(options.interface.clone()).unwrap_or_default(),
        vip: *vip,
        role: Role::Backend {
            mode: options.mode,
            addresses: Vec::new(),
            ports: options.port.clone(),
        },
        routes: options.route.as_slice().into(),
    };
    let duties: Vec<_> = options.vip.iter().map(duty).collect();
    let mut journal = journal(&options.state_dir)?;
    // A slip in the flags must not undo a set-up that works.
    setup::rehearse(&duties)?.map_err(|failure: Failure| InvalidInput(failure.to_string()))?;
    setup::converge(&duties, &mut journal)?.into_iter().collect::<Result<(), _>>()?;
    if !options.undo {
        info!("set up for {} in mode {}", joined(duties.iter().map(|duty| duty.vip)), options.mode);
    }
    Ok(())
}

fn check(options: &Options) -> Result<(), String> {
    if options.interface.is_none() && options.vip.iter().any(|(interface, _)| interface.is_none()) {
        return Err("name the interface on the balancer's network, as in --interface net1".into());
    }
    match (options.mode, options.port.is_empty()) {
        (Mode::FullNat, _) => {
            Err("mode full-nat needs nothing of a backend; do not run this".into())
        }
        (Mode::Dnat, true) => {
            Err("mode dnat routes replies by their port; add --port tcp/8080".into())
        }
        (Mode::Dnat, false) | (_, true) => Ok(()),
        (mode, false) => Err(format!("mode {mode} takes every port; remove --port")),
    }
}

fn journal(directory: &Path) -> anyhow::Result<Journal> {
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
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Journal::open(path, format!("{} {inode}", boot.trim()))
}

fn vip(text: &str) -> Result<(Option<String>, IpAddr), &'static str> {
    let (interface, address) =
        text.split_once('=').map_or((None, text), |(name, rest)| (Some(name.into()), rest));
    let address = address.parse().ok().filter(|&address| is_routable(address));
    Ok((interface, address.ok_or("that cannot be a VIP; give a unicast address like 192.0.2.10")?))
}

fn route(text: &str) -> Result<Route, &'static str> {
    const FORM: &str = "write it like 0.0.0.0/0=10.1.0.1, with a gateway of the prefix's family";
    let (to, via) = text.split_once('=').map_or((text, None), |(to, via)| (to, Some(via)));
    let to = to.parse::<IpNet>().map_err(|_| FORM)?.trunc();
    let via = via.map(str::parse).transpose().map_err(|_| FORM)?;
    via.is_none_or(|via| has_family([via], to.addr())).then_some(Route { to, via }).ok_or(FORM)
}

fn port(text: &str) -> Result<(Protocol, u16), String> {
    const FORM: &str = "write it like tcp/8080, with a port from 1 to 65534";
    let (protocol, number) = text.split_once('/').ok_or(FORM)?;
    // Routing rules cannot name port 65535.
    let number = number.parse().ok().filter(|number| (1..u16::MAX).contains(number));
    Ok((protocol.parse()?, number.ok_or(FORM)?))
}
