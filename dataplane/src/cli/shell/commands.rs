//! Every command. `docs/operating/shell.md` is the reference.

use sidelane_api::messages::CounterSet::{Forwarding, Ports, Xstats};

use super::grammar::ShellCommand;
use super::{Shell, edit, save, testpmd};

macro_rules! commands {
    ($($pattern:literal: $help:literal => $run:expr,)*) => {
        pub const COMMANDS: &[ShellCommand] = &[$(ShellCommand { pattern: $pattern, help: $help, run: $run }),*];
    };
}

commands! {
    "show port stats PORT": "counters, and rates since the last show" => testpmd::port_stats,
    "show port xstats PORT": "the driver's own counters" => testpmd::port_xstats,
    "show port info PORT": "device, driver, link, MTU and queues" => testpmd::port_info,
    "show port summary PORT": "one line for each port" => testpmd::port_summary,
    "clear port stats PORT": "counts from zero again" => |s, a| testpmd::clear(s, Ports, &a[0]),
    "clear port xstats PORT": "likewise" => |s, a| testpmd::clear(s, Xstats, &a[0]),
    "show fwd stats all": "what became of the packets" => |s, _| testpmd::forwarding_stats(s),
    "clear fwd stats all": "counts from zero again" => |s, _| testpmd::clear(s, Forwarding, "all"),
    "show config fwd": "which core polls which queue" => |s, _| testpmd::forwarding_config(s),
    "stop": "stops forwarding on every port" => |s, _| testpmd::stop(s),
    "start": "forwards again" => |s, _| testpmd::start(s),

    "show running-config": "the configuration in force" => |s, _| s.delegate(&["show", "config"], &[]),
    "show config [--FLAG]...": "the same" => |s, a| s.delegate(&["show", "config"], a),
    "show connections [FILTER]...": "tracked flows" => |s, a| s.delegate(&["show", "connections"], a),
    "show SUBJECT [--FLAG]...": "as `sidelane show`" => |s, a| s.delegate(&["show", &a[0]], &a[1..]),
    "explain PROTOCOL CLIENT:PORT VIP:PORT [--FLAG]...": "which backend a flow gets, and why"
        => |s, a| s.delegate(&["explain", &a[0], &a[1], &a[2]], &a[3..]),
    "flush connections all": "has all flows choose again" => |s, _| s.delegate(&["flush", "--all"], &[]),
    "flush connections FILTER...": "or only these" => |s, a| s.delegate(&["flush"], a),

    "add network NAME [SETTING]...": "as in `add network lan addresses 10.1.0.2/24`" => edit::add_network,
    "set network NETWORK SETTING...": "as in `set network lan gateway_addresses 10.1.0.254`"
        => edit::set_network,
    "add service NAME VIPS PORTS [SETTING]...": "as in `add service web 192.0.2.10 tcp/80,udp/53`"
        => edit::add_service,
    "set service SERVICE SETTING...": "as in `set service web idle_timeout 5m`" => edit::set_service,
    "remove service SERVICE": "with its backends and flows" => edit::remove_service,
    "add backend SERVICE NAME ADDRESSES [SETTING]...": "as in `add backend web a 10.1.0.11`"
        => edit::add_backend,
    "set backend SERVICE BACKEND SETTING...": "as in `set backend web a weight 3`" => edit::set_backend,
    "drain backend SERVICE BACKEND": "it keeps its flows and gets no new ones"
        => |s, a| edit::set_state(s, a, "draining"),
    "undrain backend SERVICE BACKEND": "it gets new flows again" => |s, a| edit::set_state(s, a, "ready"),
    "remove backend SERVICE BACKEND": "its flows choose again" => edit::remove_backend,
    "save FILE": "writes the configuration in force; comments stay" => save::save,

    "load FILE": "runs the commands in a file" => |s, a| s.load(a[0].as_ref()),
    "help [WORD]...": "the commands that start with these words" => |_, a| super::help(a),
    "quit": "ends the shell, and under `run -i` the balancer" => Shell::quit,
    "exit": "the same" => Shell::quit,
}
