//! Where in a document's text each value stands.

use std::ops::Range;

use granit_parser::{Event, Parser, Span, StrInput, StructureStyle};

pub struct OutlinePart {
    /// In bytes.
    pub span: Range<usize>,
    pub shape: OutlineShape,
    /// Whether it is laid out by lines and indentation, without brackets.
    pub is_block: bool,
}

pub enum OutlineShape {
    /// A scalar or an alias.
    Leaf,
    List(Vec<OutlinePart>),
    Map(Vec<OutlineEntry>),
}

pub struct OutlineEntry {
    pub key: String,
    /// From the key's start to the value's end.
    pub span: Range<usize>,
    pub value: OutlinePart,
}

/// The text must have been loaded already, which bounds its depth.
pub fn parse(text: &str) -> Option<OutlinePart> {
    let mut reader = OutlineReader { text, parser: crate::load::tree::parser(text) };
    loop {
        let (event, span) = reader.next()?;
        if matches!(event, Event::MappingStart { .. }) {
            return reader.part(&event, span);
        }
    }
}

struct OutlineReader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
}

impl<'a> OutlineReader<'a> {
    fn next(&mut self) -> Option<(Event<'a>, Span)> {
        self.parser.next_event()?.ok()
    }

    fn part(&mut self, event: &Event, span: Span) -> Option<OutlinePart> {
        let Range { start, end } = span.byte_range()?;
        let (is_map, style) = match event {
            Event::SequenceStart { style, .. } => (false, style),
            Event::MappingStart { style, .. } => (true, style),
            _ => {
                let span = start..start + self.text[start..end].trim_end().len();
                return Some(OutlinePart { span, shape: OutlineShape::Leaf, is_block: false });
            }
        };
        let is_block = matches!(style, StructureStyle::Block);
        let (mut items, mut entries, mut end) = (Vec::new(), Vec::new(), end);
        loop {
            let (event, span) = self.next()?;
            if matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
                let end = if is_block { end } else { span.byte_range()?.start + 1 };
                let shape =
                    if is_map { OutlineShape::Map(entries) } else { OutlineShape::List(items) };
                return Some(OutlinePart { span: start..end, shape, is_block });
            }
            let part = self.part(&event, span)?;
            if is_map {
                let entry = self.entry(event.scalar()?.0, part.span)?;
                end = entry.span.end;
                entries.push(entry);
            } else {
                end = part.span.end;
                items.push(part);
            }
        }
    }

    fn entry(&mut self, key: &str, place: Range<usize>) -> Option<OutlineEntry> {
        let (event, span) = self.next()?;
        let mut value = self.part(&event, span)?;
        let after_colon = place.end + self.text[place.end..].find(':')? + 1;
        // An absent value has no place of its own.
        if value.span.is_empty() || value.span.end <= after_colon {
            value.span = after_colon..after_colon;
        }
        Some(OutlineEntry { key: key.into(), span: place.start..value.span.end, value })
    }
}
