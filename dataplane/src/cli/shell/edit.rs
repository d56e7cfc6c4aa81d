//! The commands that change networks, services and backends.
//!
//! Settings are written into the object as YAML and read by the configuration's loader, so every
//! key works here as it does in the file, with the same errors.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sidelane_api::config::{Config, Service};
use sidelane_api::messages::Applied;
use sidelane_api::{load, validate};

use super::Shell;
use crate::cli::Failure;
use crate::cli::output::OutputFormat;

/// `base` with pairs of a key and a value set in it.
fn amended<T: DeserializeOwned>(base: impl Serialize, settings: &[String]) -> Result<T, Failure> {
    let base: BTreeMap<String, Value> = serde_json::from_value(serde_json::to_value(base)?)?;
    let mut texts: BTreeMap<_, _> = base.iter().map(|(key, it)| (key, it.to_string())).collect();
    for pair in settings.chunks(2) {
        match pair {
            [key, value] if value == "default" && key != "name" => _ = texts.remove(key),
            [key, value] if key == "ports" && !value.starts_with(['[', '{']) => {
                texts.insert(key, ports(value)?.to_string());
            }
            [key, value] => _ = texts.insert(key, yaml(value)),
            _ => return Err(Failure::invalid(format!("`{}` has no value; give one", pair[0]))),
        }
    }
    let text: String = texts.iter().map(|(key, it)| format!("{}: {it}\n", json!(key))).collect();
    load::body(text.as_bytes()).map_err(|error| {
        let problems: Vec<_> = error.into_problems().iter().map(ToString::to_string).collect();
        Failure::Invalid(problems.join("\n"))
    })
}

/// A list, a mapping, a number or a boolean as it is, `a,b` as a list, and anything else as text.
fn yaml(value: &str) -> String {
    if value.starts_with(['[', '{']) || serde_json::from_str::<Value>(value).is_ok() {
        value.into()
    } else if value.contains(',') {
        json!(list(value)).to_string()
    } else {
        json!(value).to_string()
    }
}

fn list(words: &str) -> Vec<&str> {
    words.split(',').collect()
}

fn ports(words: &str) -> Result<Value, Failure> {
    list(words).into_iter().map(port).collect()
}

/// `tcp/80`, `80/tcp` as `show services` has it, or with a target port, `tcp/80:8080`.
fn port(text: &str) -> Result<Value, Failure> {
    let wrong = || Failure::invalid(format!("`{text}` is no port; write tcp/80 or tcp/80:8080"));
    let (first, second) = text.split_once('/').ok_or_else(wrong)?;
    let is_reversed = first.starts_with(|it: char| it.is_ascii_digit()) || first == "any";
    let (protocol, ports) = if is_reversed { (second, first) } else { (first, second) };
    Ok(match ports.split_once(':') {
        Some((port, target)) => {
            let target: u16 = target.parse().map_err(|_| wrong())?;
            json!({"protocol": protocol, "port": port, "target_port": target})
        }
        None => json!({"protocol": protocol, "port": ports}),
    })
}

/// Refuses what `check` would and the socket doesn't. Faults that were there before don't count,
/// or they could not be put right one at a time.
fn check_reach(before: &Config, after: &Config) -> Result<(), Failure> {
    let words = |config: &Config| {
        let ambiguous = validate::ambiguous_egress(&config.networks, config.services.iter());
        let problems = validate::reach(config).into_iter().chain(ambiguous);
        problems.map(|it| format!("{}; {}", it.cause, it.remedy))
    };
    let mut new: Vec<_> = words(after).collect();
    for known in words(before) {
        if let Some(position) = new.iter().position(|it| *it == known) {
            new.remove(position);
        }
    }
    if new.is_empty() { Ok(()) } else { Err(Failure::Invalid(new.join("\n"))) }
}

impl Shell {
    pub(super) fn config(&self) -> Result<Config, Failure> {
        self.remote.wait(self.remote.client.config())
    }

    fn service(&self, name: &str) -> Result<Service, Failure> {
        let found = self.config()?.services.into_iter().find(|service| service.name == name);
        found.ok_or_else(|| {
            Failure::invalid(format!("there is no service `{name}`; `show services` lists them"))
        })
    }

    /// The service, and the backend's position in it.
    fn backend(&self, service: &str, name: &str) -> Result<(Service, usize), Failure> {
        let service = self.service(service)?;
        match service.backends.iter().position(|backend| backend.identity() == name) {
            Some(position) => Ok((service, position)),
            None => Err(Failure::invalid(format!(
                "service `{}` has no backend `{name}`; `show backends` lists them",
                service.name
            ))),
        }
    }

    fn put(&self, service: &Service) -> Result<(), Failure> {
        let before = self.config()?;
        let others = before.services.iter().filter(|other| other.name != service.name);
        let services = [service].into_iter().chain(others).cloned().collect();
        let after = Config { networks: before.networks.clone(), services, ..Config::default() };
        check_reach(&before, &after)?;
        self.announce(self.remote.wait(self.remote.client.put_service(service))?)
    }

    fn replace(&self, before: &Config, after: Config) -> Result<(), Failure> {
        check_reach(before, &after)?;
        self.announce(self.remote.wait(self.remote.client.replace(after.networks, after.services))?)
    }

    fn announce(&self, applied: Applied) -> Result<(), Failure> {
        OutputFormat { json: false }.print(&applied)?;
        self.remote.warn_of_agent();
        Ok(())
    }
}

pub fn add_network(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let before = session.config()?;
    let mut after = before.clone();
    // A service that names no network is on the only one, which this ends.
    if let [only] = &after.networks[..] {
        for service in &mut after.services {
            service.network = Some(only.name.clone());
        }
    }
    after.networks.push(amended(json!({"name": words[0]}), &words[1..])?);
    session.replace(&before, after)
}

pub fn set_network(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let (before, name) = (session.config()?, &words[0]);
    let mut after = before.clone();
    let Some(network) = after.networks.iter_mut().find(|network| network.name == *name) else {
        return Err(Failure::invalid(format!(
            "there is no network `{name}`; `show ports` lists them"
        )));
    };
    *network = amended(&*network, &words[1..])?;
    if network.name != *name {
        return Err(Failure::invalid("a network can't be renamed; add another"));
    }
    session.replace(&before, after)
}

pub fn add_service(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let base = json!({"name": words[0], "vips": list(&words[1]), "ports": ports(&words[2])?});
    let service: Service = amended(base, &words[3..])?;
    if session.config()?.services.iter().any(|other| other.name == service.name) {
        let name = service.name;
        return Err(Failure::invalid(format!("service `{name}` exists; `set service` changes it")));
    }
    session.put(&service)
}

pub fn set_service(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let service: Service = amended(session.service(&words[0])?, &words[1..])?;
    if service.name != words[0] {
        return Err(Failure::invalid(
            "a service can't be renamed; add another and remove this one",
        ));
    }
    session.put(&service)
}

pub fn remove_service(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let name = session.service(&words[0])?.name;
    session.announce(session.remote.wait(session.remote.client.delete_service(&name))?)
}

pub fn add_backend(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let mut service = session.service(&words[0])?;
    let base = match words[2].parse::<sidelane_api::config::Mac>() {
        Ok(mac) => json!({"name": words[1], "mac": mac}),
        Err(_) => json!({"name": words[1], "addresses": list(&words[2])}),
    };
    service.backends.push(amended(base, &words[3..])?);
    session.put(&service)
}

pub fn set_backend(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let (mut service, position) = session.backend(&words[0], &words[1])?;
    service.backends[position] = amended(&service.backends[position], &words[2..])?;
    session.put(&service)
}

pub fn set_state(session: &mut Shell, words: &[String], state: &str) -> Result<(), Failure> {
    set_backend(session, &[words, &["state".into(), state.into()]].concat())
}

pub fn remove_backend(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let (mut service, position) = session.backend(&words[0], &words[1])?;
    service.backends.remove(position);
    session.put(&service)
}
