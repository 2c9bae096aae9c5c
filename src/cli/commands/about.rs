//! Commands about the program itself.

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;
use serde_json::Value;

use crate::cli::arguments::Arguments;
use crate::cli::connect::Cluster;
use crate::cli::terminal::out::{self, note, say};
use crate::client::Call;

/// Print the release of this program, and of the cluster if one is known
#[derive(clap::Args)]
pub struct Version {
    /// Do not ask the cluster
    #[arg(long)]
    client: bool,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn version(options: Version) -> anyhow::Result<()> {
    say!("client: {}", env!("CARGO_PKG_VERSION"));
    if options.client {
        return Ok(());
    }
    let answer = async { options.cluster.client()?.json::<Value>(Call::get("/version")).await };
    match answer.await {
        Ok(answer) => {
            // kubectl needs `gitVersion` to be a Kubernetes version, so Berth's own version is a suffix of it.
            let version = answer["gitVersion"].as_str().unwrap_or("unknown");
            say!("server: {}", version.split_once("+berth.").map_or(version, |(_, own)| own));
        }
        Err(error) if options.cluster.kubeconfig.is_some() => return Err(error.into()),
        Err(error) => note!("server: {error}"),
    }
    Ok(())
}

/// Print a script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(berth completions bash)
  berth completions fish > ~/.config/fish/completions/berth.fish")]
pub struct Completions {
    shell: clap_complete::Shell,
}

pub fn completions(options: &Completions) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut Arguments::command(), "berth", &mut script);
    out::raw(&script);
    Ok(())
}

/// Print the JSON Schema of manifests, for editors
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth schema > berth.schema.json
  # Then begin each manifest with:
  # yaml-language-server: $schema=berth.schema.json")]
pub struct Schema;

pub fn schema() -> anyhow::Result<()> {
    out::Notation::Json.print(&crate::api::schema::for_editors());
    Ok(())
}

/// Write a man page for each command
#[derive(clap::Args)]
pub struct Man {
    folder: PathBuf,
}

pub fn man(options: &Man) -> anyhow::Result<()> {
    std::fs::create_dir_all(&options.folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), &options.folder))
        .with_context(|| format!("cannot write man pages to {}", options.folder.display()))
}
