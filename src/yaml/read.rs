//! Builds documents from the parser's events, within limits.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use saphyr_parser::{Event, Marker, Parser, ScalarStyle, ScanError, Tag};
use serde::de::IgnoredAny;

use super::{Content, Element, Entry, Error, Place};

const MAX_DEPTH: usize = 64;
/// Reading one file may take 256 MiB. This much of that is for its values, with aliases expanded, and the rest for its
/// text and the parser. A value's weight is the memory of all its forms: the [`Element`], its JSON, a copy of that
/// JSON, and the record.
const MAX_WEIGHT: usize = 160 << 20;
const SCALAR_WEIGHT: usize = 192;
const WEIGHT_PER_BYTE: usize = 4;
const LIST_WEIGHT: usize = 320;
/// However few entries a JSON map has, it takes a whole node of a B-tree.
const MAP_WEIGHT: usize = 1408;
/// The parser buffers all the tokens of a `[...]` or `{...}` that might be a key before it gives the first event, so
/// their number needs a limit of its own.
const MAX_TOKENS_AHEAD: usize = 600_000;
const TOO_MANY_VALUES: &str = "the file has too many values to be read within the limit of 256 MiB; split it";
/// The share of the weight that aliases may add.
const MAX_ALIASED_WEIGHT: usize = 32 << 20;

/// The documents of `text` that are not empty.
pub fn read(text: &str) -> Result<Vec<Element>, Error> {
    let mut builder = Builder::default();
    match json_values(text) {
        Some(values) => {
            for (start, value) in values {
                builder.read(&join_surrogates(value), start)?;
            }
        }
        None => builder.read(text, Place::after(""))?,
    }
    Ok(builder.documents)
}

/// Splits a stream of JSON objects, as `jq` prints, which is not one YAML document.
fn json_values(mut text: &str) -> Option<Vec<(Place, &str)>> {
    let mut values = Vec::new();
    let mut start = Place::after("");
    while text.trim_start().starts_with(['{', '[']) {
        let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        stream.next()?.ok()?;
        let (value, rest) = text.split_at_checked(stream.byte_offset())?;
        values.push((start, value));
        start = within(start, Place::after(value));
        text = rest;
    }
    text.trim().is_empty().then_some(values)
}

/// Replaces each escaped surrogate pair with its character. JSON escapes a character beyond U+FFFF as such a pair,
/// while YAML has one escape for it.
fn join_surrogates(mut json: &str) -> String {
    let half = |text: &str, at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut joined = String::with_capacity(json.len());
    while let Some(at) = json.find('\\') {
        let pair = half(json, at).zip(half(json, at + 6)).filter(|(high, _)| (0xd800..0xdc00).contains(high));
        match pair.and_then(|pair| char::decode_utf16([pair.0, pair.1]).next()?.ok()) {
            Some(character) => {
                joined.push_str(&json[..at]);
                joined.push(character);
                json = &json[at + 12..];
            }
            None => {
                let (escape, rest) = json.split_at_checked(at + 2).unwrap_or((json, ""));
                joined.push_str(escape);
                json = rest;
            }
        }
    }
    joined + json
}

/// Where `place`, in a piece of text that begins at `start`, is in the whole.
fn within(start: Place, place: Place) -> Place {
    let column = if place.line == 1 { start.column + place.column - 1 } else { place.column };
    Place { line: start.line + place.line - 1, column }
}

fn place_of(marker: &Marker) -> Place {
    Place { line: marker.line().max(1), column: marker.col() + 1 }
}

/// The most tokens that the parser may make of this character and the plain text after it. Characters inside strings
/// are counted too.
fn most_tokens_from(character: char) -> usize {
    match character {
        ':' | '?' => 3,
        ',' | '[' | ']' | '{' | '}' | '&' | '*' | '!' => 2,
        '"' | '\'' | '\n' => 1,
        _ => 0,
    }
}

/// A finished element, with the weight and depth that an alias of it would add.
#[derive(Clone)]
struct Built {
    element: Element,
    weight: usize,
    depth: usize,
}

/// A list or map whose end has not been read yet.
struct Open {
    place: Place,
    anchor: usize,
    children: Vec<Built>,
}

#[derive(Default)]
struct Builder {
    documents: Vec<Element>,
    open: Vec<Open>,
    anchors: BTreeMap<usize, Built>,
    weight: usize,
    aliased_weight: usize,
}

impl Builder {
    fn read(&mut self, text: &str, start: Place) -> Result<(), Error> {
        let tokens_ahead = Cell::new(0);
        let characters = text.chars().take_while(|character| {
            tokens_ahead.set(tokens_ahead.get() + most_tokens_from(*character));
            tokens_ahead.get() <= MAX_TOKENS_AHEAD
        });
        let mut place = start;
        for event in Parser::new_from_iter(characters) {
            // The token limit cut the parser's input short, so the event cannot be trusted.
            if tokens_ahead.replace(0) > MAX_TOKENS_AHEAD {
                return Err(Error::new(place, TOO_MANY_VALUES));
            }
            let (event, span) = event.map_err(|error| explain(&error, text, start))?;
            place = within(start, place_of(&span.start));
            self.take(event, place)?;
        }
        Ok(())
    }

    fn take(&mut self, event: Event, place: Place) -> Result<(), Error> {
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let is_text = is_tagged_as_text(tag.as_deref(), place)? || style != ScalarStyle::Plain;
                let weight = self.spend(SCALAR_WEIGHT + WEIGHT_PER_BYTE * text.len(), place)?;
                // The parser's string has spare capacity that the weight does not count, so it is copied to its exact
                // size.
                let text = String::from(&*text);
                let content = if is_text { Content::Quoted(text) } else { Content::Plain(text) };
                self.finish(Built { element: Element { place, content }, weight, depth: 0 }, anchor)
            }
            Event::SequenceStart(anchor, tag) | Event::MappingStart(anchor, tag) => {
                is_tagged_as_text(tag.as_deref(), place)?;
                self.open.push(Open { place, anchor, children: Vec::new() });
                self.check_depth(0, place)
            }
            Event::SequenceEnd => self.close(LIST_WEIGHT, |items| Ok(Content::List(items))),
            Event::MappingEnd => self.close(MAP_WEIGHT, |children| pair_up(children).map(Content::Map)),
            Event::Alias(anchor) => {
                let Some(built) = self.anchors.get(&anchor).cloned() else {
                    return Err(Error::new(place, "an alias cannot stand inside the value that it refers to"));
                };
                self.aliased_weight += self.spend(built.weight, place)?;
                if self.aliased_weight > MAX_ALIASED_WEIGHT {
                    let limit = MAX_ALIASED_WEIGHT >> 20;
                    return Err(Error::new(place, format!("aliases expand past the limit of {limit} MiB")));
                }
                self.check_depth(built.depth, place)?;
                self.finish(built, 0)
            }
            _ => Ok(()),
        }
    }

    fn spend(&mut self, weight: usize, place: Place) -> Result<usize, Error> {
        self.weight += weight;
        if self.weight > MAX_WEIGHT { Err(Error::new(place, TOO_MANY_VALUES)) } else { Ok(weight) }
    }

    fn check_depth(&self, below: usize, place: Place) -> Result<(), Error> {
        if self.open.len() + below > MAX_DEPTH {
            return Err(Error::new(place, format!("nesting is deeper than the limit of {MAX_DEPTH} levels")));
        }
        Ok(())
    }

    fn close(
        &mut self,
        own_weight: usize,
        content: impl FnOnce(Vec<Element>) -> Result<Content, Error>,
    ) -> Result<(), Error> {
        let Some(Open { place, anchor, children }) = self.open.pop() else { return Ok(()) };
        let weight = self.spend(own_weight, place)? + children.iter().map(|child| child.weight).sum::<usize>();
        let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
        let mut elements: Vec<_> = children.into_iter().map(|child| child.element).collect();
        elements.shrink_to_fit();
        let content = content(elements)?;
        self.finish(Built { element: Element { place, content }, weight, depth }, anchor)
    }

    fn finish(&mut self, built: Built, anchor: usize) -> Result<(), Error> {
        if anchor != 0 {
            self.spend(built.weight, built.element.place)?;
            self.anchors.insert(anchor, built.clone());
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(built),
            None if built.element.is_null() => {}
            None => self.documents.push(built.element),
        }
        Ok(())
    }
}

/// Whether the tag is `!!str`. An unknown tag is refused, because ignoring it would silently change the value.
fn is_tagged_as_text(tag: Option<&Tag>, place: Place) -> Result<bool, Error> {
    let Some(tag) = tag else { return Ok(false) };
    match (tag.is_yaml_core_schema(), tag.suffix.as_str()) {
        (true, "str") => Ok(true),
        (true, "int" | "float" | "bool" | "null" | "map" | "seq" | "merge" | "timestamp") => Ok(false),
        _ => Err(Error::new(
            place,
            "a value that begins with ! is a YAML tag, and this one is not known; quote the value",
        )),
    }
}

/// Makes entries of alternating keys and values. A map's own keys win over merged ones, and earlier merges over later.
fn pair_up(children: Vec<Element>) -> Result<Vec<Entry>, Error> {
    let mut entries = Vec::with_capacity(children.len() / 2);
    let mut merged = Vec::new();
    let mut lines = BTreeMap::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        let place = key.place;
        match key.content {
            Content::Plain(key) if key == "<<" => match value.content {
                Content::List(sources) => merged.extend(sources),
                _ => merged.push(value),
            },
            Content::Plain(key) | Content::Quoted(key) => {
                if let Some(first) = lines.insert(key.clone(), place.line) {
                    let hint =
                        if key == "apiVersion" || key == "kind" { "; put a line of --- between records" } else { "" };
                    return Err(Error::new(
                        place,
                        format!("the key {key:?} is given twice, first on line {first}{hint}"),
                    ));
                }
                entries.push(Entry { key, place, value });
            }
            _ => return Err(Error::new(place, "a key must be text; quote a value that begins with {{")),
        }
    }
    let mut keys: BTreeSet<_> = lines.into_keys().collect();
    for source in merged {
        let Content::Map(more) = source.content else {
            return Err(Error::new(source.place, "the merge key << takes a map, or a list of maps"));
        };
        entries.extend(more.into_iter().filter(|entry| keys.insert(entry.key.clone())));
    }
    Ok(entries)
}

/// Looks for common mistakes near a syntax error. The parser reports what it expected, which is seldom the real
/// mistake.
fn explain(error: &ScanError, text: &str, start: Place) -> Error {
    let place = place_of(error.marker());
    let nearby = (1..).zip(text.lines()).take(place.line + 1).skip(place.line.saturating_sub(2));
    for (number, line) in nearby {
        if let Some((before, _)) = line.split_once(":\u{a0}") {
            let place = Place { line: number, column: before.chars().count() + 2 };
            return Error::new(within(start, place), "the colon is followed by a non-breaking space; type a plain one");
        }
        if line.starts_with("```") {
            let message = "this is a Markdown fence; keep only the lines between the fences";
            return Error::new(within(start, Place { line: number, column: 1 }), message);
        }
        let indent = line.chars().take_while(|c| c.is_whitespace());
        if let Some((column, odd)) = (1..).zip(indent).find(|(_, c)| *c != ' ').filter(|_| !line.trim().is_empty()) {
            let what = if odd == '\t' { "a tab" } else { "a non-breaking space" };
            let message = format!("the line is indented with {what}; YAML is indented with plain spaces");
            return Error::new(within(start, Place { line: number, column }), message);
        }
    }
    let hint = match error.info() {
        info if info.contains("mapping values are not allowed") => {
            "; check the indentation, and quote a value that has \": \" in it"
        }
        info if info.contains("expected key") || info.contains("expected '-'") => "; check the indentation",
        info if info.contains("unknown anchor") => "; quote a value that begins with *",
        _ => "",
    };
    Error::new(within(start, place), format!("not valid YAML: {}{hint}", error.info()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn values(text: &str) -> Value {
        read(text).unwrap().iter().map(Element::to_json).collect()
    }

    fn error(text: &str) -> String {
        read(text).unwrap_err().to_string()
    }

    #[test]
    fn empty_documents_and_comments_are_skipped() {
        assert_eq!(values("# a\n---\n---\na: 1 # b\n---\n# c\n...\n"), json!([{"a": 1}]));
    }

    #[test]
    fn own_keys_win_over_merged_ones_and_earlier_merges_over_later() {
        let text = "- &x {a: 1, b: 1}\n- &y {b: 2, c: 2}\n- {<<: [*x, *y], a: 3}";
        assert_eq!(values(text)[0][2], json!({"a": 3, "b": 1, "c": 2}));
    }

    #[test]
    fn json_reads_with_tabs_surrogates_and_several_values() {
        let text = "{\n\t\"a\":\t\"\\ud83d\\ude00 \\\\ud83d \\/\"\n}\n{\"b\":2}";
        assert_eq!(values(text), json!([{"a": "😀 \\ud83d /"}, {"b": 2}]));
        assert_eq!(read(text).unwrap()[1].get("b").unwrap().place, Place { line: 4, column: 6 });
    }

    #[test]
    fn slips_are_named_with_their_place() {
        assert_eq!(error("a: 1\nb: 2\na: 3"), "3:1: the key \"a\" is given twice, first on line 1");
        assert!(error("a:\n\tb: 1").starts_with("2:1: the line is indented with a tab"));
        assert!(error("a: 1\nb:\u{a0}2\nc: 3").starts_with("2:3: the colon is followed by a non-breaking space"));
        assert!(error("```yaml\na: 1\n```").contains("Markdown"));
        assert!(error("a: !secret b").contains("tag"));
        assert!(error("a: &a [*a]").contains("alias"));
    }

    #[test]
    fn nesting_and_alias_expansion_are_bounded() {
        assert!(error(&format!("a: {}{}", "[".repeat(100), "]".repeat(100))).contains("nesting"));
        let chain: String = (1..100).map(|n| format!("- &a{n} [*a{}]\n", n - 1)).collect();
        assert!(error(&format!("- &a0 x\n{chain}")).contains("nesting"));
        let bomb: String = (1..30).map(|n| format!("- &a{n} [*a{0}, *a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
        assert!(error(&format!("- &a0 x\n{bomb}")).contains("aliases expand"));
    }
}
