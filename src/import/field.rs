//! Reads a document and remembers what has been read, so that the rest can be named.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::manifest::Foreign;
use crate::yaml::{Content, Element};

/// Where a block of HCL has its label.
pub const LABEL: &str = "(label)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// The manifests lack something, and may need an edit.
    Lost,
    /// Berth does this in another way, or something had to be assumed.
    Differs,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    pub line: usize,
    pub weight: Weight,
    pub text: String,
}

/// One file. Its elements are known by their addresses.
pub struct Source {
    documents: Vec<Element>,
    opened: RefCell<HashSet<*const Element>>,
    /// Nothing below these needs a note.
    settled: RefCell<HashSet<*const Element>>,
    notes: RefCell<BTreeSet<Note>>,
}

impl Source {
    pub fn new(documents: Vec<Element>) -> Self {
        Self { documents, opened: RefCell::default(), settled: RefCell::default(), notes: RefCell::default() }
    }

    pub fn documents(&self) -> impl Iterator<Item = (Option<Foreign>, Field<'_>)> {
        let field = |element| Field { source: self, element: Some(element), key: "", line: element.place.line };
        self.documents.iter().map(move |document| (Foreign::of(document), field(document)))
    }

    pub fn notes(&self) -> Vec<Note> {
        self.documents.iter().for_each(|document| self.note_unread(document, ""));
        self.notes.take().into_iter().collect()
    }

    fn note_unread(&self, element: &Element, parent: &str) {
        match &element.content {
            _ if self.settled.borrow().contains(&std::ptr::from_ref(element)) => {}
            Content::List(items) => items.iter().for_each(|item| self.note_unread(item, parent)),
            Content::Map(entries) => {
                for entry in entries.iter().filter(|entry| entry.key != LABEL && !is_empty(&entry.value)) {
                    if self.opened.borrow().contains(&std::ptr::from_ref(&entry.value)) {
                        self.note_unread(&entry.value, &entry.key);
                    } else {
                        let path =
                            if parent.is_empty() { entry.key.clone() } else { format!("{parent}.{}", entry.key) };
                        let text = format!("{path} has no equal in Berth");
                        self.notes.borrow_mut().insert(Note { line: entry.place.line, weight: Weight::Lost, text });
                    }
                }
            }
            Content::Plain(_) | Content::Quoted(_) => {}
        }
    }
}

fn is_empty(element: &Element) -> bool {
    element.is_null() || matches!(&element.content, Content::List(items) if items.is_empty())
}

/// A value that may be absent. Getting a field counts as reading it, but not as reading the fields below it.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    source: &'a Source,
    element: Option<&'a Element>,
    pub key: &'a str,
    line: usize,
}

impl<'a> Field<'a> {
    /// Follows a path with dots. Of a block that is given twice it takes the first, which leaves the second unread.
    pub fn get(self, path: &str) -> Self {
        path.split('.').fold(self, |field, key| field.child(key))
    }

    /// As [`Self::get`], for a key that may have dots of its own.
    pub fn child(self, key: &str) -> Self {
        self.matching(|name| name == key).next().unwrap_or(Self { element: None, ..self })
    }

    /// Every block with this name, and every item of a list with it.
    pub fn all(self, key: &str) -> Vec<Self> {
        self.matching(|name| name == key).flat_map(Self::items).collect()
    }

    pub fn entries(self) -> Vec<Self> {
        self.matching(|name| name != LABEL).collect()
    }

    /// It reads none of their values.
    pub fn keys(self) -> Vec<&'a str> {
        self.element.into_iter().flat_map(Element::entries).map(|entry| entry.key.as_str()).collect()
    }

    fn matching(self, is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Self> {
        // HCL's JSON writes a block as a list of one.
        let element = match self.element.map(|element| &element.content) {
            Some(Content::List(items)) => items.first(),
            _ => self.element,
        };
        element.into_iter().flat_map(Element::entries).filter(move |entry| is_wanted(&entry.key)).map(move |entry| {
            self.source.opened.borrow_mut().insert(&entry.value);
            Self {
                element: Some(&entry.value).filter(|value| !value.is_null()),
                key: &entry.key,
                line: entry.place.line,
                ..self
            }
        })
    }

    /// A value that is not a list counts as a list of one.
    pub fn items(self) -> Vec<Self> {
        match self.element.map(|element| &element.content) {
            Some(Content::List(items)) => {
                items.iter().map(|item| Self { element: Some(item), line: item.place.line, ..self }).collect()
            }
            Some(_) => vec![self],
            None => Vec::new(),
        }
    }

    pub fn exists(self) -> bool {
        self.element.is_some()
    }

    pub fn present(self) -> Option<Self> {
        self.exists().then_some(self)
    }

    pub fn or(self, other: Self) -> Self {
        if self.exists() { self } else { other }
    }

    /// The text, for a field that may also be written in a longer form.
    pub fn short(self) -> Option<&'a str> {
        self.element?.text()
    }

    pub fn is_list(self) -> bool {
        matches!(self.element, Some(Element { content: Content::List(_), .. }))
    }

    pub fn text(self) -> Option<&'a str> {
        self.parsed("text", Some)
    }

    pub fn label(self) -> Option<&'a str> {
        self.child(LABEL).text()
    }

    pub fn texts(self) -> Vec<&'a str> {
        self.items().into_iter().filter_map(Self::text).collect()
    }

    pub fn strings(self) -> BTreeMap<&'a str, &'a str> {
        self.entries().into_iter().map(|entry| (entry.key, entry.text().unwrap_or_default())).collect()
    }

    pub fn number(self) -> Option<u64> {
        self.parsed("a whole number", |text| text.parse().ok())
    }

    pub fn flag(self) -> bool {
        self.parsed("true or false", |text| text.to_lowercase().parse().ok()).unwrap_or(false)
    }

    /// Notes a value that `parse` cannot read.
    pub fn parsed<T>(self, expected: &str, parse: impl FnOnce(&'a str) -> Option<T>) -> Option<T> {
        let parsed = self.element?.text().and_then(parse);
        if parsed.is_none() {
            self.lose(format!("{} is left out, as it is not {expected}", self.key));
        }
        parsed
    }

    /// For what says nothing, or says what Berth does anyway.
    pub fn pass_over(self, paths: &[&str]) {
        paths.iter().for_each(|path| self.get(path).settle());
    }

    /// Passes over the field if it has one of these values, and otherwise notes it.
    pub fn expect(self, usual: &[&str]) {
        if self.short().is_none_or(|text| !usual.contains(&text)) {
            self.lose(format!("{} has no equal in Berth", self.key));
        }
    }

    /// Notes why the field is left out, if it is there.
    pub fn lose(self, why: impl Into<String>) {
        self.settle();
        self.note(Weight::Lost, why);
    }

    /// Notes what Berth does in its place, if it is there.
    pub fn replace(self, how: &str) {
        self.settle();
        self.note(Weight::Differs, format!("{} is left out: {how}", self.key));
    }

    /// Notes something about a field that is there, and still has to be read.
    pub fn note(self, weight: Weight, text: impl Into<String>) {
        if self.exists() {
            self.source.notes.borrow_mut().insert(Note { line: self.line, weight, text: text.into() });
        }
    }

    pub fn settle(self) {
        self.source.settled.borrow_mut().extend(self.element.map(std::ptr::from_ref));
    }
}
