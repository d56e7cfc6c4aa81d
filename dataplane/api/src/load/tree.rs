//! A document as a tree that knows its lines, with aliases and merge keys resolved.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Marker, Options, Parser, ScalarStyle, StrInput};

use super::MAX_DEPTH;
use super::error::{LineColumn, Located, quoted};
use super::size::{Excess, Size};
use crate::validate::{KeyStep, Problem};

#[derive(Clone)]
pub(super) struct YamlNode<'a> {
    pub place: LineColumn,
    pub value: YamlValue<'a>,
}

#[derive(Clone)]
pub(super) enum YamlValue<'a> {
    /// Nothing or `""`, which are blank, or a `null` that is written out.
    Empty {
        is_blank: bool,
    },
    /// Always text: the model, not the spelling, says what is a number or a boolean.
    Scalar(Cow<'a, str>),
    List(Rc<[YamlNode<'a>]>),
    Map(Rc<[YamlEntry<'a>]>),
}

#[derive(Clone)]
pub(super) struct YamlEntry<'a> {
    pub key: Cow<'a, str>,
    /// Its place is the key's.
    pub node: YamlNode<'a>,
}

impl YamlNode<'_> {
    /// The place of a key like `services[2].mode`, or of as much of it as the document has.
    pub fn locate(&self, key: &[KeyStep]) -> LineColumn {
        let mut node = self;
        for step in key {
            let next = match (&node.value, step) {
                (YamlValue::List(items), KeyStep::Index(index)) => items.get(*index),
                // One value stands for a list.
                (_, KeyStep::Index(_)) => Some(node),
                (YamlValue::Map(entries), KeyStep::Field(name)) => {
                    entries.iter().find(|entry| entry.key == *name).map(|entry| &entry.node)
                }
                _ => None,
            };
            let Some(next) = next else { break };
            node = next;
        }
        node.place
    }
}

pub(super) enum ParseError {
    At(Located),
    Memory,
}

type Parsed<T> = Result<T, Box<ParseError>>;

fn fault(place: LineColumn, cause: impl Display, remedy: impl Display) -> Box<ParseError> {
    let problem = Problem::new("", cause, remedy);
    Box::new(ParseError::At(Located { place: Some(place), problem }))
}

pub(super) fn parser(text: &str) -> Parser<'_, StrInput<'_>> {
    // Another crate of the same build may turn on the parser's `comments` feature.
    let mut options = Options::default();
    options.set_emit_comments(false);
    Parser::new_from_str_with_options(text, options)
}

/// Parses the one document of `text`, in `room` bytes of memory.
pub(super) fn parse(text: &str, room: u64) -> Parsed<YamlNode<'_>> {
    let (anchors, size) = (HashMap::new(), Size::default());
    let mut builder = TreeBuilder { text, parser: parser(text), anchors, size, room };
    let mut root = None;
    loop {
        let (event, place) = builder.next()?;
        if matches!(event, Event::StreamEnd { .. }) {
            break;
        }
        if !event.is_node() {
            continue;
        }
        let node = builder.node(event, place, 0)?;
        if !matches!(node.value, YamlValue::Empty { .. }) && root.replace(node).is_some() {
            let remedy = "keep one document in a file: remove the `---` and merge the two, or if \
                          these are Kubernetes objects, give them to kubectl";
            return Err(fault(place, "a second YAML document starts here", remedy));
        }
    }
    // A file that was emptied by accident must not remove every service.
    let remedy = "give `networks` and `services`; write `services: []` to have none";
    root.ok_or_else(|| fault(LineColumn { line: 1, column: 1 }, "it is empty", remedy))
}

struct TreeBuilder<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored<'a>>,
    size: Size,
    room: u64,
}

#[derive(Clone)]
struct Anchored<'a> {
    value: YamlValue<'a>,
    size: Size,
    depth: usize,
}

impl<'a> TreeBuilder<'a> {
    fn next(&mut self) -> Parsed<(Event<'a>, LineColumn)> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, place_of(&span.start))),
            Some(Err(error)) => {
                Err(self.syntax_error(place_of(error.marker()), &error.info(), Some(error.kind())))
            }
            None => Ok((Event::stream_end(), LineColumn { line: 1, column: 1 })),
        }
    }

    fn syntax_error(
        &self,
        place: LineColumn,
        cause: &str,
        kind: Option<&ErrorKind>,
    ) -> Box<ParseError> {
        use ErrorKind::*;
        let blames_tab = matches!(
            kind,
            Some(
                TabNotAllowed
                    | TabInIndentation
                    | TabInBlockIndentation
                    | TabAtBlockScalarStart
                    | TabInPlainScalar
            )
        );
        // The parser reports these some lines from where they are.
        for (number, line) in (1..).zip(self.text.lines()) {
            let words = line.trim_start();
            let before = number <= place.line;
            let tabbed = line[..line.len() - words.len()].contains('\t');
            let (cause, remedy) = match words.as_bytes() {
                [b'`', b'`', b'`', ..] => ("this is a Markdown code fence", "remove both fences"),
                [b'/', b'/' | b'*', ..] if before => ("this is no YAML comment", "start it with #"),
                _ if tabbed && number >= place.line && blames_tab => {
                    ("this line is indented with a tab", "indent with spaces, not tabs")
                }
                _ => continue,
            };
            return fault(LineColumn { line: number, column: 1 }, cause, remedy);
        }
        let remedy = match kind {
            Some(UnknownAnchor | MissingAnchorOrAliasName) => {
                "define an anchor (&name) before its alias (*name)"
            }
            Some(
                RecursionLimitExceeded
                | DirectiveByteLimitExceeded { .. }
                | TooManyReservedDirectiveParams { .. },
            ) => return too_deep(place),
            _ => "check the indentation, quotes and brackets here and just above",
        };
        fault(place, format_args!("this is not valid YAML or JSON: {cause}"), remedy)
    }

    fn node(&mut self, event: Event<'a>, place: LineColumn, depth: usize) -> Parsed<YamlNode<'a>> {
        if depth > MAX_DEPTH {
            return Err(too_deep(place));
        }
        if let Some(tag) = event.tag().filter(|tag| tag.is_custom()) {
            let cause = format_args!("the tag {} is not known", quoted(&tag.original()));
            return Err(fault(place, cause, "write the value itself"));
        }
        let (anchor, before) = (event.anchor_id(), self.size);
        self.grow(Size::VALUE, place)?;
        if matches!(event, Event::SequenceStart { .. } | Event::MappingStart { .. }) {
            self.grow(Size::COLLECTION, place)?;
        }
        let value = match event {
            Event::Scalar { value, style, .. } => self.scalar(value, style, place)?,
            Event::SequenceStart { .. } => self.list(depth)?,
            Event::MappingStart { .. } => self.map(depth)?,
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, place, depth)?,
            _ => return Err(self.syntax_error(place, "a value is missing", None)),
        };
        if let Some(anchor) = anchor {
            let (size, depth) = (self.size.since(before), depth_of(&value));
            self.anchors.insert(anchor, Anchored { value: value.clone(), size, depth });
        }
        Ok(YamlNode { place, value })
    }

    fn grow(&mut self, by: Size, place: LineColumn) -> Parsed<()> {
        self.size.grow(by, self.room).map_err(|excess| match excess {
            Excess::Size => {
                Box::new(ParseError::At(Located { place: Some(place), problem: excess.problem() }))
            }
            Excess::Memory(_) => Box::new(ParseError::Memory),
        })
    }

    fn scalar(
        &mut self,
        text: Cow<'a, str>,
        style: ScalarStyle,
        at: LineColumn,
    ) -> Parsed<YamlValue<'a>> {
        self.grow(Size::of_text(&text), at)?;
        if text.contains(char::REPLACEMENT_CHARACTER) {
            let cause = format_args!("{} is not in UTF-8 or UTF-16", quoted(&text));
            return Err(fault(at, cause, "save the file as UTF-8"));
        }
        let plain = matches!(style, ScalarStyle::Plain { .. });
        let null = plain && matches!(&*text, "~" | "null" | "Null" | "NULL");
        // The parser gives a value that is left out as `~`.
        let is_omitted = matches!(style, ScalarStyle::Plain { implicit: true, .. });
        let is_blank = is_omitted || text.trim().is_empty();
        Ok(if null || is_blank { YamlValue::Empty { is_blank } } else { YamlValue::Scalar(text) })
    }

    fn alias(&mut self, anchor: usize, place: LineColumn, depth: usize) -> Parsed<YamlValue<'a>> {
        let Some(anchored) = self.anchors.get(&anchor).cloned() else {
            return Err(fault(place, "this alias is inside its own anchor", "move it out"));
        };
        if depth + anchored.depth > MAX_DEPTH {
            return Err(too_deep(place));
        }
        self.grow(anchored.size, place)?;
        Ok(anchored.value)
    }

    /// The next node of the open list or mapping, or `None` at its end.
    fn child(&mut self, depth: usize) -> Parsed<Option<YamlNode<'a>>> {
        match self.next()? {
            (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _) => Ok(None),
            (event, place) => self.node(event, place, depth + 1).map(Some),
        }
    }

    fn list(&mut self, depth: usize) -> Parsed<YamlValue<'a>> {
        let mut items = Vec::new();
        while let Some(item) = self.child(depth)? {
            items.push(item);
        }
        Ok(YamlValue::List(items.into()))
    }

    fn map(&mut self, depth: usize) -> Parsed<YamlValue<'a>> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        while let Some(YamlNode { place, value: key }) = self.child(depth)? {
            let YamlValue::Scalar(key) = key else {
                let remedy = "write `key: value`; a template's {{ }} must be filled in first";
                return Err(fault(place, "a key is missing or is not a word", remedy));
            };
            let blank = YamlValue::Empty { is_blank: true };
            let value = self.child(depth)?.map_or(blank, |node| node.value);
            if key == "<<" {
                merge(&value, place, &mut merged)?;
            } else {
                entries.push(YamlEntry { key, node: YamlNode { place, value } });
            }
        }
        let mut keys = HashSet::new();
        if let Some(second) = entries.iter().find(|entry| !keys.insert(entry.key.clone())) {
            let cause = format_args!("the key {} is given twice", quoted(&second.key));
            let remedy = "keep one, or start a new list entry with `-`";
            return Err(fault(second.node.place, cause, remedy));
        }
        entries.extend(merged.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        Ok(YamlValue::Map(entries.into()))
    }
}

fn merge<'a>(
    source: &YamlValue<'a>,
    place: LineColumn,
    into: &mut Vec<YamlEntry<'a>>,
) -> Parsed<()> {
    match source {
        YamlValue::Map(entries) => {
            into.extend(entries.iter().cloned());
            Ok(())
        }
        YamlValue::List(items) => items.iter().try_for_each(|item| merge(&item.value, place, into)),
        _ => Err(fault(place, "`<<` can merge only mappings", "write it like `<<: *defaults`")),
    }
}

fn depth_of(value: &YamlValue) -> usize {
    let below = match value {
        YamlValue::List(items) => items.iter().map(|item| depth_of(&item.value)).max(),
        YamlValue::Map(entries) => entries.iter().map(|entry| depth_of(&entry.node.value)).max(),
        YamlValue::Empty { .. } | YamlValue::Scalar(_) => None,
    };
    below.map_or(0, |depth| depth + 1)
}

fn too_deep(place: LineColumn) -> Box<ParseError> {
    let cause = format_args!("nesting is past the limit of {MAX_DEPTH} levels");
    fault(place, cause, "look for brackets that are never closed")
}

fn place_of(marker: &Marker) -> LineColumn {
    LineColumn { line: marker.line() as u32, column: marker.col() as u32 + 1 }
}
