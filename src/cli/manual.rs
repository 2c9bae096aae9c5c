//! Keeps the generated parts of `docs/` current: a test fails while one is stale, and `UPDATE_DOCS=1` rewrites it.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::api::{Access, AccessMode, Kind, schema};
use crate::words::listed;

const MARK: &str =
    "<!-- The rest of this page is generated from the source: UPDATE_DOCS=1 cargo test --lib cli:: -->\n";

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name)
}

/// Checks that the part of the page after [`MARK`] equals `generated`.
pub fn check_part(name: &str, generated: &str) {
    let page = std::fs::read_to_string(path(name)).unwrap();
    let (written, _) = page.split_once(MARK).unwrap_or_else(|| panic!("docs/{name} lacks the line {MARK}"));
    check_file(name, &format!("{written}{MARK}\n{generated}"));
}

fn check_file(name: &str, wanted: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path(name), wanted).unwrap();
    }
    let is_current = std::fs::read_to_string(path(name)).is_ok_and(|found| found == wanted);
    assert!(is_current, "docs/{name} is stale; regenerate it with: UPDATE_DOCS=1 cargo test --lib cli::");
}

/// Builds the reference page, with a table for each object in the schemas. An object that appears in several places is
/// described only in the first.
#[derive(Default)]
struct Reference {
    page: String,
    /// The fields of each object that has a section, and its heading.
    sections: Vec<(&'static Value, String)>,
}

impl Reference {
    fn describe(&mut self, prefix: &str, object: &'static Value) {
        let mut inner = Vec::new();
        let required = |name: &str| object["required"].as_array().is_some_and(|names| names.contains(&name.into()));
        let mut fields: Vec<_> = object["properties"].as_object().unwrap().iter().collect();
        fields.sort_by_key(|(name, _)| !required(name));
        self.page += "| Field | Type | Default | Meaning |\n|---|---|---|---|\n";
        for (name, field) in fields.iter().copied() {
            let r#type = self.type_of(&format!("{prefix}{name}"), field, &mut inner);
            let default = match &field["default"] {
                _ if required(name) => "required".into(),
                Value::String(text) if !text.is_empty() => format!("`{text}`"),
                plain @ (Value::Number(_) | Value::Bool(_)) => format!("`{plain}`"),
                _ => String::new(),
            };
            self.page += &format!("| `{name}` | {type} | {default} | {} |\n", meaning(field));
        }
        for (heading, object) in inner {
            self.page += &format!("\n### {heading}\n\n");
            let is_said_above = fields.iter().any(|(_, field)| meaning(field) == meaning(object));
            if !is_said_above && !meaning(object).is_empty() {
                self.page += &format!("{}\n\n", meaning(object));
            }
            self.describe(&format!("{heading}."), object);
        }
    }

    fn type_of(&mut self, path: &str, schema: &'static Value, inner: &mut Vec<(String, &'static Value)>) -> String {
        match (schema["type"].as_str().unwrap(), schema["format"].as_str()) {
            _ if schema["enum"].is_array() => {
                listed(schema["enum"].as_array().unwrap().iter().map(|word| format!("`{}`", word.as_str().unwrap())))
            }
            ("array", _) => format!("list of {}", self.type_of(path, &schema["items"], inner)),
            ("object", _) if schema["properties"].is_null() => {
                format!("map of {}", self.type_of(path, &schema["additionalProperties"], inner))
            }
            ("object", _) => {
                let known = self.sections.iter().find(|(fields, _)| **fields == schema["properties"]);
                let heading = known.map(|(_, heading)| heading.clone()).unwrap_or_else(|| {
                    self.sections.push((&schema["properties"], path.into()));
                    inner.push((path.into(), schema));
                    path.into()
                });
                format!("[object](#{})", heading.to_lowercase().replace('.', "").replace(' ', "-"))
            }
            ("string", Some("span")) => "duration".into(),
            ("string", Some("timestamp")) => "time".into(),
            ("string", Some(format @ ("size" | "cpu"))) => format.into(),
            (plain, _) => plain.into(),
        }
    }
}

fn meaning(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ").replace('|', "\\|")
}

fn access_modes() -> String {
    let row = |mode: AccessMode| {
        let Access { nodes, allocations, writers } = mode.access();
        format!("| `{mode}` | {nodes} | {allocations} | {writers} |\n")
    };
    let rows = AccessMode::ALL.map(row).concat();
    format!(
        "How many of each a volume may have at once.\n\n| `accessMode` | Nodes | Allocations | Writers |\n|---|---|---|---|\n{rows}"
    )
}

#[test]
fn the_reference_has_every_field() {
    let specs = schema::WRITTEN.map(|kind| (kind, &schema::of(kind)["properties"]["spec"]));
    let sections = specs.iter().map(|(kind, spec)| (&spec["properties"], kind.to_string())).collect();
    let mut reference = Reference { sections, ..Reference::default() };
    for (kind, spec) in specs {
        let scope = if kind.is_namespaced() { "" } else { " It has no namespace." };
        reference.page += &format!("## {kind}\n\n{}{scope}\n\n", meaning(spec));
        reference.describe(&format!("{kind} "), spec);
        if kind == Kind::Volume {
            reference.page += &format!("\n### Access modes\n\n{}", access_modes());
        }
        reference.page += "\n";
    }
    reference.page += "## Metadata\n\nEvery kind has it.\n\n";
    reference.describe("Metadata ", &schema::of(Kind::Job)["properties"]["metadata"]);
    check_part("manifests.md", &reference.page);
}

#[test]
fn the_published_schema_is_current() {
    check_file("berth.schema.json", &format!("{:#}\n", schema::for_editors()));
}
