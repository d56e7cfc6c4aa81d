//! The ways in which people and templates write numbers and booleans, and advice on misspellings.

use std::net::IpAddr;

use ipnet::IpNet;

pub(super) fn whole_number(text: &str) -> Option<u64> {
    let digits = text.replace('_', "").to_ascii_lowercase();
    if let Some(hex) = digits.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).ok();
    }
    digits.parse().ok().or_else(|| {
        // Helm prints a million as 1e+06. In some countries 1.000 is a thousand, so that is
        // not taken for one.
        let number: f64 = digits.parse().ok().filter(|_| !digits.ends_with(".000"))?;
        let exact = (0.0..=2f64.powi(53)).contains(&number) && number.fract() == 0.0;
        exact.then_some(number as u64)
    })
}

pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// What is wrong with `text`, and the remedy, given that an address parser refused it.
pub(super) fn address_advice(text: &str) -> (&'static str, String) {
    if let Ok(address) = text.parse::<IpAddr>() {
        let length = if address.is_ipv4() { 24 } else { 64 };
        ("has no prefix length", format!("add it, as in {address}/{length}"))
    } else if let Ok(prefix) = text.parse::<IpNet>() {
        ("has a prefix length", format!("write the address alone: {}", prefix.addr()))
    } else if text.contains([',', ' ']) {
        ("is not one address", "write several as a list, like [192.0.2.1, 192.0.2.2]".into())
    } else if text.contains('/') || text.eq_ignore_ascii_case("default") {
        ("is not a prefix", "write it like 10.1.0.0/24, 0.0.0.0/0 or fd00::/64".into())
    } else {
        let remedy = "write it like 192.0.2.10 or 2001:db8::10, without a port or leading zeros";
        ("is not an IP address", remedy.into())
    }
}

/// The known key that `key` most likely stands for.
pub(super) fn nearest(key: &str, known: &[&'static str]) -> Option<&'static str> {
    let key: String = key.chars().take(64).collect::<String>().to_lowercase();
    let likeness = |candidate: &str| {
        let edits = strsim::normalized_damerau_levenshtein(&key, candidate);
        let part = key.len() >= 3 && (candidate.contains(&key) || key.contains(candidate));
        if part { edits.max(0.6) } else { edits }
    };
    let scored = known.iter().rev().map(|&candidate| (likeness(candidate), candidate));
    let best = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (best.0 >= 0.5).then_some(best.1)
}
