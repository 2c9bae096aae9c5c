//! Reads HCL into the tree that YAML is read into. A block becomes an entry whose map holds its label.
//!
//! Variables with defaults and locals are filled in. Any other expression stays as `${...}` in the text.

use std::cell::Cell;
use std::collections::BTreeMap;

use hcl_edit::Span;
use hcl_edit::expr::{Expression, ObjectKey};
use hcl_edit::structure::{Body, Structure};
use hcl_edit::template::{Element as Piece, Template};

use super::field::LABEL;
use crate::yaml::{Content, Element, Entry, Error, Place};

/// Locals that name each other can grow without end.
const MOST_SUBSTITUTED_BYTES: usize = 4 << 20;
const MOST_NESTED_NAMES: usize = 8;

struct Reader<'a> {
    text: &'a str,
    line_starts: Vec<usize>,
    /// By names such as `var.image`.
    values: BTreeMap<String, &'a Expression>,
    substituted: Cell<usize>,
}

pub fn read(text: &str) -> Result<Element, Error> {
    let text = &text.replace("\r\n", "\n");
    let body = hcl_edit::parser::parse_body(text).map_err(|error| {
        let place = Place { line: error.location().line(), column: error.location().column() };
        Error::new(
            place,
            format!(
                "not valid HCL2: {}; if Nomad reads it, import what `nomad job run -output` prints",
                error.message()
            ),
        )
    })?;
    let mut values = BTreeMap::new();
    for block in body.blocks() {
        for attribute in block.body.attributes() {
            let name = match (block.ident.as_str(), block.labels.first(), attribute.key.as_str()) {
                ("variable", Some(name), "default") => format!("var.{}", name.as_str()),
                ("variables", None, name) => format!("var.{name}"),
                ("locals", None, name) => format!("local.{name}"),
                _ => continue,
            };
            values.insert(name, &attribute.value);
        }
    }
    let line_starts = text.match_indices('\n').map(|(at, _)| at + 1).collect();
    let reader = Reader { text, line_starts, values, substituted: Cell::new(0) };
    Ok(Element { place: Place { line: 1, column: 1 }, content: Content::Map(reader.entries(&body)) })
}

impl Reader<'_> {
    fn place(&self, of: &impl Span) -> Place {
        let at = of.span().map_or(0, |span| span.start);
        Place { line: self.line_starts.partition_point(|start| *start <= at) + 1, column: 1 }
    }

    fn spelling(&self, of: &impl Span) -> &str {
        of.span().and_then(|span| self.text.get(span)).unwrap_or_default().trim()
    }

    fn entries(&self, body: &Body) -> Vec<Entry> {
        let entry = |structure: &Structure| match structure {
            Structure::Attribute(attribute) => Entry {
                key: attribute.key.as_str().into(),
                place: self.place(&attribute.key),
                value: self.value(&attribute.value, 0),
            },
            Structure::Block(block) => {
                let place = self.place(&block.ident);
                let label = block
                    .labels
                    .first()
                    .map(|label| Element { place, content: Content::Quoted(label.as_str().into()) });
                let label = label.map(|value| Entry { key: LABEL.into(), place, value });
                let content = Content::Map(label.into_iter().chain(self.entries(&block.body)).collect());
                Entry { key: block.ident.as_str().into(), place, value: Element { place, content } }
            }
        };
        body.iter().map(entry).collect()
    }

    fn value(&self, expression: &Expression, depth: usize) -> Element {
        let content = match expression {
            Expression::Null(_) | Expression::Bool(_) | Expression::Number(_) => {
                Content::Plain(self.spelling(expression).into())
            }
            Expression::UnaryOp(operation) if operation.expr.is_number() => {
                Content::Plain(self.spelling(expression).into())
            }
            Expression::String(text) => Content::Quoted(text.value().clone()),
            Expression::StringTemplate(template) => Content::Quoted(self.filled(template, depth)),
            Expression::HeredocTemplate(heredoc) => Content::Quoted(self.filled(&heredoc.template, depth)),
            Expression::Array(items) => Content::List(items.iter().map(|item| self.value(item, depth)).collect()),
            Expression::Object(fields) => {
                let entry = |(key, value): (&ObjectKey, &Expression)| {
                    let name = self.spelling(key).trim_matches('"').into();
                    Entry { key: name, place: self.place(key), value: self.value(value, depth) }
                };
                Content::Map(fields.iter().map(|(key, value)| entry((key, value.expr()))).collect())
            }
            _ => match self.values.get(self.spelling(expression)).filter(|value| self.may_substitute(value, depth)) {
                Some(value) => self.value(value, depth + 1).content,
                None => Content::Quoted(format!("${{{}}}", self.spelling(expression))),
            },
        };
        Element { place: self.place(expression), content }
    }

    fn may_substitute(&self, value: &Expression, depth: usize) -> bool {
        self.substituted.set(self.substituted.get().saturating_add(self.spelling(value).len()));
        depth < MOST_NESTED_NAMES && self.substituted.get() <= MOST_SUBSTITUTED_BYTES
    }

    fn filled(&self, template: &Template, depth: usize) -> String {
        let text = |piece: &Piece| match piece {
            Piece::Literal(text) => text.value().clone(),
            Piece::Interpolation(inner) => match self.value(&inner.expr, depth).text() {
                Some(text) => text.into(),
                None => self.spelling(piece).into(),
            },
            Piece::Directive(_) => format!("${{({})}}", self.spelling(piece)),
        };
        template.iter().map(text).collect()
    }
}
