//! Checks `docs/reference/annotations.md` against what is read and written.

use std::collections::BTreeSet;

use serde_json::Value;
use strum::VariantNames;

use super::settings::Annotation;
use super::{Reason, keys};

const PAGE: &str = include_str!("../../../docs/reference/annotations.md");

/// The rows of the table whose first heading this is, in the section of that title.
fn rows(section: &str, heading: &str) -> impl Iterator<Item = &'static str> {
    let text = PAGE.split_once(&format!("# {section}\n")).expect("the section exists").1;
    let table = text.split_once(&format!("\n| {heading} |")).expect("the table exists").1;
    table.lines().skip(2).take_while(|line| line.starts_with('|'))
}

/// The quoted names in that table's first column.
fn listed(section: &str, heading: &str) -> BTreeSet<String> {
    let cells = rows(section, heading).filter_map(|row| row.split('|').nth(1));
    set(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)))
}

fn set(names: impl IntoIterator<Item = impl Into<String>>) -> BTreeSet<String> {
    names.into_iter().map(Into::into).collect()
}

#[test]
fn it_lists_every_annotation_and_no_other() {
    let of_services = Annotation::VARIANTS.iter().map(|word| format!("{}{word}", keys::PREFIX));
    assert_eq!(listed("On a Service", "Annotation"), set(of_services));
    let of_pods = [keys::WEIGHT, keys::ADDRESSES, keys::MAC, keys::BACKEND_SETUP];
    assert_eq!(listed("On a pod", "Annotation"), set(of_pods));
}

#[test]
fn it_lists_every_condition_and_reason_and_no_other() {
    assert_eq!(listed("Conditions", "Type"), set(keys::CONDITIONS));
    assert_eq!(listed("Conditions", "Reason"), set(Reason::VARIANTS.iter().copied()));
}

#[test]
fn it_lists_every_field_of_a_service_network_and_no_other() {
    let definition: Value = serde_saphyr::from_str(crate::CRDS).unwrap();
    let spec = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";
    let fields = |path: &str| set(definition.pointer(path).unwrap().as_object().unwrap().keys());
    let table = ("ServiceNetwork", "Field of `spec`");
    assert_eq!(listed(table.0, table.1), fields(spec));
    let row = rows(table.0, table.1).find(|row| row.starts_with("| `bgp`")).unwrap();
    for field in fields(&format!("{spec}/bgp/properties")) {
        assert!(row.contains(&format!("`{field}`")), "{field}");
    }
}
