//! Edits a file's text so that it has another configuration. Only the values that differ are
//! touched, so comments, anchors, order and spelling stay. Lines that have to go become comments.

mod outline;
mod spelling;

use std::collections::HashMap;
use std::ops::Range;

use outline::{OutlineEntry, OutlinePart, OutlineShape};
use serde_json::{Map, Value};

use crate::difference::identity;

/// A step towards `new` from `old`, which is what the text has. A change under an anchor reaches
/// its aliases too, and the next step puts that right.
pub(super) fn step(text: &str, old: &Value, new: &Value) -> Option<String> {
    let mut editor = Editor {
        text,
        newline: if text.contains("\r\n") { "\r\n" } else { "\n" },
        is_json: serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok(),
        edits: Vec::new(),
    };
    editor.value("", &outline::parse(text)?, old, new);
    // At one place, what was added to an inner value stays before what was added to an outer one.
    editor.edits.sort_by_key(|(span, _)| span.start);
    let (mut edited, mut done) = (String::new(), 0);
    for (span, replacement) in editor.edits {
        edited.extend([text.get(done..span.start)?, &replacement]);
        done = span.end;
    }
    Some(edited + &text[done..])
}

struct Editor<'a> {
    text: &'a str,
    newline: &'static str,
    is_json: bool,
    edits: Vec<(Range<usize>, String)>,
}

/// What a list or a mapping gets: a value, and in a mapping its key.
type Addition<'a> = (Option<&'a str>, &'a Value);

impl Editor<'_> {
    /// Returns false if the part can't be made to fit, and so must be written anew.
    fn value(&mut self, key: &str, part: &OutlinePart, old: &Value, new: &Value) -> bool {
        match (&part.shape, old, new) {
            _ if old == new => {}
            (OutlineShape::Map(entries), Value::Object(old), Value::Object(new)) => {
                self.map(part, entries, old, new);
            }
            (OutlineShape::List(items), Value::Array(old), Value::Array(new))
                if items.len() == old.len() =>
            {
                self.list(key, part, items, old, new);
            }
            // One value stands for a list.
            (OutlineShape::Map(_), Value::Array(old), Value::Array(new)) if new.len() == 1 => {
                return old.first().is_some_and(|old| self.value("", part, old, &new[0]));
            }
            _ if part.is_block => return false,
            _ => {
                let space = if part.span.is_empty() { " " } else { "" };
                self.replace(part.span.clone(), format!("{space}{}", self.flow((None, new))));
            }
        }
        true
    }

    fn map(
        &mut self,
        part: &OutlinePart,
        entries: &[OutlineEntry],
        old: &Map<String, Value>,
        new: &Map<String, Value>,
    ) {
        let has_merge = entries.iter().any(|entry| entry.key == "<<");
        let (mut kept, mut additions) = (vec![true; entries.len()], Vec::new());
        for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
            let [old, new] = [old, new].map(|all| all.get(key).unwrap_or(&Value::Null));
            // A client's prefix is its identity, however it is spelt.
            if old == new || key == "prefix" {
                continue;
            }
            let Some(position) = entries.iter().position(|entry| entry.key == *key) else {
                additions.push((Some(&**key), new));
                continue;
            };
            // A key that is absent would get the merged value.
            let goes = new.is_null() && !has_merge;
            if goes || !self.value(key, &entries[position].value, old, new) {
                kept[position] = false;
                additions.extend((!goes).then_some((Some(&**key), new)));
            }
        }
        let spans: Vec<_> = entries.iter().map(|entry| entry.span.clone()).collect();
        self.members(part, &spans, &kept, &additions);
    }

    fn list(
        &mut self,
        key: &str,
        part: &OutlinePart,
        items: &[OutlinePart],
        old: &[Value],
        new: &[Value],
    ) {
        let successors = successors(key, old, new);
        let (mut kept, mut is_added) = (Vec::new(), vec![true; new.len()]);
        for ((item, old), successor) in items.iter().zip(old).zip(successors) {
            let successor = successor.filter(|&position| self.value("", item, old, &new[position]));
            successor.inspect(|&position| is_added[position] = false);
            kept.push(successor.is_some());
        }
        let added = new.iter().zip(is_added).filter(|(_, is_added)| *is_added);
        let additions: Vec<_> = added.map(|(value, _)| (None, value)).collect();
        let spans: Vec<_> = items.iter().map(|item| item.span.clone()).collect();
        self.members(part, &spans, &kept, &additions);
    }

    /// Removes the members that are not kept, and adds others after the last.
    fn members(
        &mut self,
        part: &OutlinePart,
        spans: &[Range<usize>],
        kept: &[bool],
        additions: &[Addition],
    ) {
        let removed = (0..spans.len()).filter(|&position| !kept[position]);
        if part.is_block {
            let is_list = matches!(part.shape, OutlineShape::List(_));
            removed.for_each(|position| self.comment_out(spans[position].clone(), is_list));
            let before = &self.text[self.line_start(spans[0].start)..spans[0].start];
            let indent = if is_list { indentation(before) } else { before.chars().count() };
            let lines = additions.iter().flat_map(|&(key, value)| {
                key.map_or_else(|| spelling::item(value), |key| spelling::entry(key, value))
            });
            let added = lines.map(|line| format!("{}{:indent$}{line}", self.newline, "")).collect();
            let end = self.line_end(part.span.end);
            return self.edits.push((end..end, added));
        }
        let first_kept = kept.iter().position(|&is_kept| is_kept);
        for position in removed {
            // Each takes one comma with it.
            let Range { start, end } = spans[position];
            let span = match first_kept {
                Some(first) if first < position => spans[position - 1].end..end,
                _ => start..spans.get(position + 1).map_or(end, |next| next.start),
            };
            self.replace(span, String::new());
        }
        let joint = first_kept.map(|_| String::new());
        let added: Vec<_> =
            joint.into_iter().chain(additions.iter().map(|&it| self.flow(it))).collect();
        let end = spans.last().map_or(part.span.end - 1, |last| last.end);
        self.edits.push((end..end, added.join(", ")));
    }

    fn flow(&self, (key, value): Addition) -> String {
        let spell =
            |value: &Value| if self.is_json { value.to_string() } else { spelling::flow(value) };
        key.map_or_else(|| spell(value), |key| format!("{}: {}", spell(&key.into()), spell(value)))
    }

    /// The comments within the span stay.
    fn replace(&mut self, span: Range<usize>, mut replacement: String) {
        let lines: Vec<_> = self.text[span.clone()].split('\n').collect();
        for pair in lines.windows(2).filter(|_| !self.is_json) {
            if let Some(at) = pair[0].find('#') {
                let indent = indentation(pair[1]);
                replacement += &format!(" {}\n{:indent$}", &pair[0][at..], "");
            }
        }
        self.edits.push((span, replacement));
    }

    fn comment_out(&mut self, span: Range<usize>, is_item: bool) {
        let mut line = self.line_start(span.start);
        // The first entry of an item leaves the item its dash.
        let mut at = if is_item { line + indentation(&self.text[line..]) } else { span.start };
        let column = at - line;
        while at < span.end {
            self.edits.push((at..at, "# ".into()));
            let Some(length) = self.text[line..].find('\n') else { break };
            line += length + 1;
            at = line + indentation(&self.text[line..]).min(column);
        }
    }

    fn line_start(&self, at: usize) -> usize {
        self.text[..at].rfind('\n').map_or(0, |newline| newline + 1)
    }

    fn line_end(&self, at: usize) -> usize {
        self.text[at..].find(['\r', '\n']).map_or(self.text.len(), |length| at + length)
    }
}

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}

/// For each old item, its position among the new ones.
fn successors(key: &str, old: &[Value], new: &[Value]) -> Vec<Option<usize>> {
    let name = |item: &Value| identity(key, item).unwrap_or_else(|| item.to_string());
    let positions: HashMap<_, _> = new.iter().map(name).zip(0..).collect();
    let found: Vec<_> = old.iter().map(|item| positions.get(&name(item)).copied()).collect();
    // Additions go to the end, so where the order counts, those that stay must be the first.
    let is_in_order = found.iter().flatten().zip(0..).all(|(&position, wanted)| position == wanted);
    if is_in_order || old.iter().all(|item| identity(key, item).is_some()) {
        return found;
    }
    (0..old.len()).map(|position| (position < new.len()).then_some(position)).collect()
}
