//! Keeps a Warning for each of a Service's current mistakes, since `kubectl describe` shows Events
//! and no conditions. One that has expired is written again, and one that is no longer true gives
//! way to an Event that says so.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use crate::index::Index;
use crate::model::write::Write;
use crate::model::{Name, Warning, digest, keys};

/// Of an object's name in its Event's, which must leave room for an id within 253 characters.
const LONGEST_STEM: usize = 200;

/// What shows an Event: a kind, a name and a UID.
type Subject<'a> = (&'static str, &'a Name, &'a str);

pub fn update(index: &Index, name: &Name, warnings: &[Warning], now: Timestamp) -> Vec<Write> {
    let own = index.services.get(name).map(|it| ("Service", name, it.uid.as_str()));
    let mut wanted = BTreeMap::new();
    for (own, warning) in own.into_iter().cycle().zip(warnings) {
        let pod = warning.pod.as_ref().map(|(name, uid)| ("Pod", name, uid.as_str()));
        for subject in std::iter::once(own).chain(pod) {
            let id = digest(&[own.2, subject.2, &warning.message]);
            wanted.insert(event_name(subject, id), (subject, warning));
        }
    }
    let causes: BTreeSet<_> = warnings.iter().map(|warning| cause_in(&warning.message)).collect();
    let mut writes = Vec::new();
    for (stale, told) in index.events_of(name) {
        if wanted.remove(stale).is_some() {
            continue;
        }
        let cause = cause_in(&told.message);
        // With another remedy it is still the same mistake.
        let remains = causes.contains(cause);
        if let Some(own) = own.filter(|(_, _, uid)| *uid == told.subject && !remains) {
            let rest = if warnings.is_empty() { "; no mistake remains" } else { "" };
            let name = event_name(own, digest(&[&told.uid]));
            let message = format!("no longer so: {cause}{rest}");
            writes.push(Write::Event(event(&name, own, ["Normal", "Resolved", &message], now)));
        }
        writes.push(Write::DeleteEvent(stale.clone()));
    }
    writes.extend(wanted.into_iter().map(|(missing, (subject, warning))| {
        let mut event =
            event(&missing, subject, ["Warning", warning.reason.as_ref(), &warning.message], now);
        event.metadata.labels = Some([(keys::OWNER.into(), name.name.to_string())].into());
        Write::Event(event)
    }));
    writes
}

fn cause_in(message: &str) -> &str {
    message.split("; ").next().unwrap_or_default()
}

/// The same name on a retry, or from another leader, makes one Event of them.
fn event_name((_, Name { namespace, name }, _): Subject, id: u64) -> Name {
    let stem = name.get(..LONGEST_STEM).unwrap_or(name).trim_end_matches(['.', '-']);
    Name::new(namespace, &format!("{stem}.{id:016x}"))
}

fn event(
    name: &Name,
    subject: Subject,
    [severity, reason, message]: [&str; 3],
    now: Timestamp,
) -> Box<Event> {
    let (kind, object, uid) = subject;
    Box::new(Event {
        metadata: name.metadata(),
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            ..object.reference(kind, uid)
        },
        type_: Some(severity.into()),
        reason: Some(reason.into()),
        message: Some(message.into()),
        source: Some(EventSource { component: Some("sidelane-controller".into()), host: None }),
        count: Some(1),
        first_timestamp: Some(Time(now)),
        last_timestamp: Some(Time(now)),
        ..Event::default()
    })
}
