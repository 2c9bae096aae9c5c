//! Manifests as people save them, read into checked records, and the merge that `apply` makes of them.
//!
//! It uses `api` and `yaml`, and reads files. It stays away from the network and from printing.

mod document;
mod foreign;
mod merge;
mod source;
#[cfg(test)]
mod tests;
mod typing;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use document::{nearest_kind, records};
pub use foreign::Foreign;
use serde_json::Value;
pub use source::{load, name as name_of_file};

use crate::api::{DEFAULT_NAMESPACE, Name, Object, Ref};
use crate::yaml::{self, Content, Element, Place};

/// Checking a file stops at this many faults, because each takes memory and nobody reads so many.
const MOST_FAULTS_PER_FILE: usize = 1000;

/// One record of a file, which has passed every check that needs no cluster.
#[derive(Debug)]
pub struct Manifest {
    pub object: Object,
    /// The fields that were written, and no defaults.
    written: Value,
    origin: Origin,
}

#[derive(Debug)]
struct Origin {
    file: Arc<str>,
    element: Element,
}

/// The namespace of records that name none.
#[derive(Clone, Debug)]
pub struct Namespace {
    pub name: Name,
    /// The user named the namespace with a flag, so a record that names another is a mistake.
    is_required: bool,
}

impl Namespace {
    pub fn new(asked: Option<Name>, usual: Option<Name>) -> Self {
        let [asked, usual] = [asked, usual].map(|name| name.filter(|name| !name.is_empty()));
        Self { is_required: asked.is_some(), name: asked.or(usual).unwrap_or(Name::new_static(DEFAULT_NAMESPACE)) }
    }
}

/// Reads files, folders and `-` for standard input. It gives every record, or every fault.
pub fn read(paths: &[PathBuf], is_recursive: bool, namespace: &Namespace) -> Result<Vec<Manifest>, Faults> {
    let mut reader = Reader { namespace, manifests: Vec::new(), faults: Vec::new() };
    for path in source::expand(paths, is_recursive, &mut reader.faults) {
        match source::load(&path) {
            Ok(bytes) => reader.file(source::name(&path), &bytes),
            Err(fault) => reader.faults.push(fault),
        }
    }
    if reader.manifests.is_empty() && reader.faults.is_empty() {
        reader.faults.extend(paths.iter().map(|path| Fault::of_file(&source::name(path), "has no records")));
    }
    reader.finish()
}

struct Reader<'a> {
    namespace: &'a Namespace,
    manifests: Vec<Manifest>,
    faults: Vec<Fault>,
}

impl Reader<'_> {
    fn file(&mut self, file: Arc<str>, bytes: &[u8]) {
        let text = yaml::decode(bytes);
        let of_hcl = text.as_deref().ok().and_then(Foreign::of_hcl);
        let documents = text.and_then(|text| yaml::read(&text));
        // A Kubernetes manifest may be a slip of one line, so each of its records gets a message of its own.
        let foreign = match documents.as_deref() {
            Ok([first, ..]) if first.get("kind").is_some() => None,
            Ok([first, ..]) => Foreign::of(first).or(of_hcl),
            _ => of_hcl,
        };
        if let Some(foreign) = foreign {
            return self
                .faults
                .push(Fault::of_file(&file, format_args!("is {foreign}; `berth import` turns it into manifests")));
        }
        match documents {
            Ok(documents) => {
                let earlier_faults = self.faults.len();
                for element in documents.into_iter().flat_map(document::records) {
                    if self.faults.len() - earlier_faults >= MOST_FAULTS_PER_FILE {
                        let message = format!("has {MOST_FAULTS_PER_FILE} faults or more; the rest was not checked");
                        // This goes before the file's other faults, because only the first few are printed.
                        self.faults.insert(earlier_faults, Fault::of_file(&file, message));
                        return;
                    }
                    match document::read(Origin { file: file.clone(), element }, self.namespace) {
                        Ok(manifest) => self.manifests.push(manifest),
                        Err(faults) => self.faults.extend(faults),
                    }
                }
            }
            Err(yaml::Error { place, message }) => self.faults.push(Fault { file, place: Some(place), message }),
        }
    }

    fn finish(mut self) -> Result<Vec<Manifest>, Faults> {
        let mut seen = BTreeMap::new();
        for manifest in &self.manifests {
            if let Some(Origin { file, element }) = seen.insert(manifest.reference(), &manifest.origin) {
                let message = format!("the record is given twice; the other is at {file}:{}", element.place.line);
                self.faults.push(manifest.fault("metadata.name", &message));
            }
        }
        if self.faults.is_empty() { Ok(self.manifests) } else { Err(Faults(self.faults)) }
    }
}

impl Manifest {
    pub fn reference(&self) -> Ref {
        self.object.reference()
    }

    /// Turns the server's message about a field into a fault at that field's place in the file.
    pub fn fault(&self, field: &str, message: &str) -> Fault {
        self.origin.fault(field, message)
    }
}

impl Origin {
    fn fault(&self, field: &str, message: &str) -> Fault {
        let kind = self.element.get("kind").and_then(Element::text);
        let name = self.element.get("metadata").and_then(|metadata| metadata.get("name")?.text());
        let record = kind
            .zip(name)
            .filter(|(_, name)| !name.is_empty())
            .map(|(kind, name)| format!("{:.64}/{name:.253}", kind.to_lowercase()));
        let parts = [record.as_deref().unwrap_or_default(), field, message];
        let message = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ");
        Fault {
            file: self.file.clone(),
            place: Some(locate(&self.element, field).unwrap_or(self.element.place)),
            message,
        }
    }
}

/// Where a path such as `spec.tasks[0].env.A` was written, or else the nearest part of it that was.
fn locate(element: &Element, path: &str) -> Option<Place> {
    let path = path.strip_prefix('.').unwrap_or(path);
    let (place, inner, rest) = match (&element.content, path.strip_prefix('[').and_then(|path| path.split_once(']'))) {
        (Content::List(items), Some((index, rest))) => {
            let item = items.get(index.parse::<usize>().ok()?)?;
            (item.place, item, rest)
        }
        _ => {
            // A key may have dots of its own, so the longest that fits is taken.
            let fitting = element.entries().iter().filter_map(|entry| {
                let rest = path.strip_prefix(&entry.key).filter(|rest| rest.is_empty() || rest.starts_with(['.', '[']));
                Some((entry.place, &entry.value, rest?))
            });
            fitting.min_by_key(|(_, _, rest)| rest.len())?
        }
    };
    locate(inner, rest).or(Some(place))
}

/// A mistake in a manifest. It is printed in the form that compilers use, so that editors can jump to it.
#[derive(Debug)]
pub struct Fault {
    file: Arc<str>,
    place: Option<Place>,
    message: String,
}

impl Fault {
    fn of_file(file: &Arc<str>, message: impl fmt::Display) -> Self {
        Self { file: file.clone(), place: None, message: message.to_string() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.place {
            Some(place) => write!(f, "{}:{place}: {}", self.file, self.message),
            None => write!(f, "{}: {}", self.file, self.message),
        }
    }
}

#[derive(Debug)]
pub struct Faults(pub Vec<Fault>);
