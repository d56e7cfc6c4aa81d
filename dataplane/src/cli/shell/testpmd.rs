//! The commands that testpmd has too, with output that its users and their scripts can read.

use std::io::{self, Write};
use std::time::Instant;

use sidelane_api::messages::{CounterRow, CounterSet, PortRow};

use super::Shell;
use crate::cli::Failure;
use crate::cli::output::{self, Columns, harmless};

pub struct Sample {
    at: Instant,
    /// Packets and bytes received, then sent.
    counters: [u64; 4],
}

impl Shell {
    /// The ports that a word names, with their numbers.
    fn ports(&self, word: &str) -> Result<Vec<(usize, PortRow)>, Failure> {
        let mut ports: Vec<_> =
            (0..).zip(self.remote.wait(self.remote.client.ports(None))?).collect();
        let named = ports.iter().position(|(_, port)| port.name == word);
        match named.or(word.parse().ok().filter(|&number| number < ports.len())) {
            _ if word == "all" => Ok(ports),
            Some(number) => Ok(vec![ports.swap_remove(number)]),
            None => Err(Failure::invalid(format!(
                "there is no port `{word}`; give all, a name, or a number up to {}",
                ports.len().saturating_sub(1)
            ))),
        }
    }

    fn counters(&self, set: CounterSet) -> Result<CounterRows, Failure> {
        self.remote.wait(self.remote.client.counters(set)).map(CounterRows)
    }
}

struct CounterRows(Vec<CounterRow>);

impl CounterRows {
    fn of<'a>(&'a self, port: Option<&'a PortRow>) -> impl Iterator<Item = &'a CounterRow> {
        self.0.iter().filter(move |row| row.port.as_ref() == port.map(|port| &port.name))
    }

    fn get(&self, port: Option<&PortRow>, name: &str) -> u64 {
        self.of(port).find(|row| row.name == name).map_or(0, |row| row.value)
    }
}

fn banner(out: &mut dyn Write, fill: char, title: &str) -> io::Result<()> {
    let title = if title.is_empty() { String::new() } else { format!(" {title} ") };
    let room = 76_usize.saturating_sub(title.len());
    let [left, right] = [room / 2, room - room / 2].map(|width| fill.to_string().repeat(width));
    writeln!(out, "  {left}{title}{right}")
}

fn fields(out: &mut dyn Write, fields: &[(&str, u64)]) -> io::Result<()> {
    let field = |(name, value): &(&str, u64)| format!("{:<11} {value:<12} ", format!("{name}:"));
    writeln!(out, "  {}", fields.iter().map(field).collect::<String>().trim_end())
}

pub fn port_stats(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let (ports, at) = (session.ports(&words[0])?, Instant::now());
    let cleared = session.counters(CounterSet::Ports)?;
    Ok(output::print(|out| {
        for (number, port) in &ports {
            let counters = [port.rx_packets, port.rx_bytes, port.tx_packets, port.tx_bytes];
            let last = session.samples.insert(port.name.clone(), Sample { at, counters });
            let rate = |index: usize| {
                last.as_ref().map_or(0.0, |last| {
                    let seconds = at.duration_since(last.at).as_secs_f64();
                    counters[index].saturating_sub(last.counters[index]) as f64 / seconds
                })
            };
            let get = |name| cleared.get(Some(port), name);
            writeln!(out)?;
            banner(out, '#', &format!("NIC statistics for port {number}"))?;
            let (packets, missed, bytes) = (get("rx_packets"), get("rx_missed"), get("rx_bytes"));
            fields(out, &[("RX-packets", packets), ("RX-missed", missed), ("RX-bytes", bytes)])?;
            fields(out, &[("RX-errors", get("rx_errors"))])?;
            fields(out, &[("RX-nombuf", get("rx_nombuf"))])?;
            let (packets, errors, bytes) = (get("tx_packets"), get("tx_errors"), get("tx_bytes"));
            fields(out, &[("TX-packets", packets), ("TX-errors", errors), ("TX-bytes", bytes)])?;
            writeln!(out, "\n  Throughput (since last show)")?;
            for (way, index) in [("Rx", 0), ("Tx", 2)] {
                let (packets, bits) = (rate(index), 8.0 * rate(index + 1));
                writeln!(out, "  {way}-pps: {packets:12.0}          {way}-bps: {bits:12.0}")?;
            }
            banner(out, '#', "")?;
        }
        Ok(())
    })?)
}

pub fn port_xstats(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let (ports, counters) = (session.ports(&words[0])?, session.counters(CounterSet::Xstats)?);
    Ok(output::print(|out| {
        for (number, port) in &ports {
            writeln!(out, "###### NIC extended statistics for port {number}")?;
            for row in counters.of(Some(port)) {
                writeln!(out, "{}: {}", harmless(&row.name), row.value)?;
            }
        }
        Ok(())
    })?)
}

fn link(port: &PortRow) -> &'static str {
    if port.link_up { "up" } else { "down" }
}

pub fn port_info(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let ports = session.ports(&words[0])?;
    Ok(output::print(|out| {
        for (number, port) in &ports {
            writeln!(out, "\n{0} Infos for port {number} {0}", "*".repeat(21))?;
            for (name, fact) in [
                ("Name", port.name.clone()),
                ("MAC address", port.mac.to_string()),
                ("Device name", port.device.clone()),
                ("Driver name", port.driver.clone()),
                ("Link status", link(port).into()),
                ("Link came up", output::count(port.link_ups as usize, "time")),
                ("MTU", port.mtu.to_string()),
                ("Current number of RX queues", port.queues.to_string()),
                ("Current number of TX queues", port.queues.to_string()),
                ("Networks", port.networks.join(", ")),
            ] {
                writeln!(out, "{name}: {}", harmless(&fact))?;
            }
        }
        Ok(())
    })?)
}

pub fn port_summary(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let mut rows =
        vec![["Port", "MAC Address", "Name", "Driver", "Status"].map(String::from).into()];
    for (number, port) in session.ports(&words[0])? {
        let status = link(&port).into();
        rows.push(vec![number.to_string(), port.mac.to_string(), port.name, port.driver, status]);
    }
    Ok(output::print(|out| Columns::default().write(&rows, out))?)
}

pub fn clear(session: &mut Shell, set: CounterSet, word: &str) -> Result<(), Failure> {
    let (ports, remote) = (session.ports(word)?, &session.remote);
    let only = ports.first().filter(|_| word != "all").map(|(_, port)| port.name.as_str());
    remote.wait(remote.client.clear_counters(set, only))?;
    let what = match set {
        CounterSet::Ports => "NIC statistics",
        CounterSet::Xstats => "NIC extended statistics",
        CounterSet::Forwarding => "Forward statistics",
    };
    Ok(output::print(|out| {
        ports.iter().try_for_each(|(number, _)| writeln!(out, "  {what} for port {number} cleared"))
    })?)
}

pub fn forwarding_stats(session: &Shell) -> Result<(), Failure> {
    let (ports, counters) = (session.ports("all")?, session.counters(CounterSet::Forwarding)?);
    let block = |out: &mut dyn Write, ports: &[(usize, PortRow)]| {
        let sum = |name| ports.iter().map(|(_, port)| counters.get(Some(port), name)).sum::<u64>();
        for (way, good, lost) in [
            ("RX", sum("rx_packets"), sum("rx_dropped")),
            ("TX", sum("tx_packets"), sum("tx_dropped")),
        ] {
            let names = ["packets", "dropped", "total"].map(|name| format!("{way}-{name}"));
            fields(out, &[(&names[0], good), (&names[1], lost), (&names[2], good + lost)])?;
        }
        io::Result::Ok(())
    };
    Ok(output::print(|out| {
        for port in &ports {
            writeln!(out)?;
            banner(out, '-', &format!("Forward statistics for port {}", port.0))?;
            block(out, std::slice::from_ref(port))?;
            banner(out, '-', "")?;
        }
        writeln!(out)?;
        banner(out, '+', "Accumulated forward statistics for all ports")?;
        block(out, &ports)?;
        let [forwarded, answered, dropped] =
            ["forwarded", "answered", "dropped"].map(|name| counters.get(None, name));
        fields(out, &[("Forwarded", forwarded), ("Answered", answered), ("Dropped", dropped)])?;
        banner(out, '+', "")
    })?)
}

pub fn forwarding_config(session: &Shell) -> Result<(), Failure> {
    let (ports, status) =
        (session.ports("all")?, session.remote.wait(session.remote.client.status())?);
    let polled = |queue| ports.iter().filter(move |(_, port)| queue < usize::from(port.queues));
    let (cores, state) = (status.workers.len(), if status.stopped { "stopped" } else { "started" });
    let streams: usize = (0..cores).map(|queue| polled(queue).count()).sum();
    Ok(output::print(|out| {
        let count = ports.len();
        writeln!(
            out,
            "sidelane packet forwarding - ports={count} - cores={cores} - streams={streams} - {state}"
        )?;
        for (queue, worker) in status.workers.iter().enumerate() {
            let streams = polled(queue).count();
            writeln!(out, "Logical Core {} forwards packets on {streams} streams:", worker.core)?;
            for (port, _) in polled(queue) {
                writeln!(out, "  RX P={port}/Q={queue} -> TX P={port}/Q={queue}")?;
            }
        }
        Ok(())
    })?)
}

fn say(text: &str) -> Result<(), Failure> {
    Ok(output::print(|out| writeln!(out, "{text}"))?)
}

pub fn start(session: &Shell) -> Result<(), Failure> {
    let remote = &session.remote;
    if !remote.wait(remote.client.set_forwarding(true))?.changed {
        return say("Packet forwarding already started");
    }
    forwarding_config(session)
}

pub fn stop(session: &Shell) -> Result<(), Failure> {
    let remote = &session.remote;
    if !remote.wait(remote.client.set_forwarding(false))?.changed {
        return say("Packet forwarding not started");
    }
    forwarding_stats(session)?;
    say("\nDone. Nothing is forwarded or answered until `start`.")
}
