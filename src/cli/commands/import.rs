//! `berth import`.

use std::path::PathBuf;

use crate::api::{Name, Size};
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::{self, Line, say};
use crate::import::{self, Assumptions, Converted, Input, Weight};
use crate::{manifest, yaml};

/// Print manifests for Nomad jobs and volumes, Compose files or Kubernetes manifests
///
/// It needs no cluster. Whatever has no equal in Berth is named with its file and line, in a comment and on standard
/// error. Read those notes before you apply the result.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth import db.nomad.hcl volume.hcl > db.yaml
  docker compose config | berth import - --plugin nfs")]
pub struct Options {
    /// A file, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The plugin of volumes for which the files name none
    #[arg(long, default_value = "local")]
    plugin: Name,
    /// The capacity of volumes for which the files give none
    #[arg(long, default_value = "10Gi", value_name = "SIZE")]
    capacity: Size,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut loaded = Vec::new();
    for path in &options.files {
        let folder = std::path::absolute(path)?.parent().map(PathBuf::from).unwrap_or_default();
        loaded.push((
            manifest::name_of_file(path),
            folder,
            manifest::load(path).map_err(|fault| bad_input(fault.to_string()))?,
        ));
    }
    let inputs: Vec<_> = loaded.iter().map(|(name, folder, bytes)| Input { name, folder, bytes }).collect();
    let assumptions = Assumptions { plugin: options.plugin.to_string(), capacity: options.capacity.to_string() };
    let converted = import::convert(&inputs, &assumptions).map_err(bad_input)?;
    for (input, Converted { records, notes }) in inputs.iter().zip(&converted) {
        for note in notes {
            let weight = if note.weight == Weight::Lost { "lost" } else { "note" };
            // A line end in a name or a key must not end the comment.
            let text = format!("{}:{}: {weight}: {:.400}", input.name, note.line, note.text)
                .replace(|it: char| it.is_control() || it.is_whitespace(), " ");
            say!("# {text}");
            out::eprint(&Line::from(text));
        }
        records.iter().for_each(|record| out::raw(format!("---\n{}", yaml::write(record)).as_bytes()));
    }
    anyhow::ensure!(
        converted.iter().any(|it| !it.records.is_empty()),
        "nothing could be imported; the notes above say why"
    );
    Ok(())
}
