//! Turns the files of Nomad, Compose and Kubernetes into manifests. It reads no file and prints nothing.
//!
//! **Guarantee.** Nothing is dropped in silence: `field` notes whatever a converter has not read. Every record that comes
//! out is valid: `records` leaves out, with a note, whatever Berth would refuse.

mod compose;
mod field;
mod hcl;
mod kubernetes;
mod nomad;
mod records;
#[cfg(test)]
mod tests;
mod units;

use std::path::Path;

use serde_json::Value;

use self::field::Source;
pub use self::field::{Note, Weight};
use self::records::Records;
use crate::manifest::{self, Foreign};
use crate::yaml::{self, Place};

/// This is far above any file that people write. Parsing HCL takes many times a file's size in memory.
const MOST_BYTES: usize = 4 << 20;

pub struct Input<'a> {
    pub name: &'a str,
    /// Where the file's relative paths begin.
    pub folder: &'a Path,
    pub bytes: &'a [u8],
}

/// What the files do not say.
pub struct Assumptions {
    pub plugin: String,
    pub capacity: String,
}

pub struct Converted {
    pub records: Vec<Value>,
    pub notes: Vec<Note>,
}

/// Gives one result for each input. The error has the file's name and the place.
pub fn convert(inputs: &[Input], assumptions: &Assumptions) -> Result<Vec<Converted>, String> {
    let read = |input: &Input| read(input).map_err(|error| format!("{}:{error}", input.name));
    let sources = inputs.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let known = kubernetes::Known::among(&sources);
    let mut records = Records::new(assumptions);
    let mut made = Vec::new();
    for (input, source) in inputs.iter().zip(&sources) {
        for (kind, document) in source.documents() {
            match kind {
                Some(Foreign::NomadJob) => nomad::jobs(document, &mut records),
                Some(Foreign::NomadVolume) => nomad::volume(document, &mut records),
                Some(Foreign::Compose) => compose::convert(document, input.folder, &mut records),
                Some(Foreign::Kubernetes) => kubernetes::convert(document, &known, &mut records),
                None => document.lose("this document is of no kind that can be imported"),
            }
        }
        made.push(records.take());
    }
    // One file's job may have read another file's ConfigMap, so the notes are gathered last.
    Ok(made.into_iter().zip(&sources).map(|(records, source)| Converted { records, notes: source.notes() }).collect())
}

fn read(input: &Input) -> Result<Source, yaml::Error> {
    let start = Place { line: 1, column: 1 };
    if input.bytes.len() > MOST_BYTES {
        return Err(yaml::Error::new(
            start,
            format!("the file is larger than the limit of {} MiB; split it", MOST_BYTES >> 20),
        ));
    }
    let text = yaml::decode(input.bytes)?;
    let is_hcl =
        Foreign::of_hcl(&text).is_some() || [".hcl", ".nomad"].iter().any(|ending| input.name.ends_with(ending));
    let documents = match is_hcl && !text.trim_start().starts_with('{') {
        true if Foreign::of_hcl(&text) == Some(Foreign::NomadVolume) => {
            vec![hcl::read(&nomad::with_maps_as_values(&text))?]
        }
        true => vec![hcl::read(&text)?],
        false => yaml::read(&text)?.into_iter().flat_map(manifest::records).map(nomad::as_in_hcl).collect(),
    };
    if documents.iter().all(|document| Foreign::of(document).is_none()) {
        return Err(yaml::Error::new(
            start,
            "this is not a Nomad job or volume, a Compose file or a Kubernetes manifest",
        ));
    }
    Ok(Source::new(documents))
}
