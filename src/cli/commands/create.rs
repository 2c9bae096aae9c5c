//! `berth create secret`.

use std::io::Read;
use std::path::Path;

use serde_json::json;

use crate::api::{Key, Secret, SecretData, SecretSpec, Sensitive, limits, validate};
use crate::cli::connect::Cluster;
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::say;
use crate::words::listed;

/// Create a record from flags
#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Create a Secret from files or values
    #[command(after_help = "Examples:
  berth create secret cloud --from-file token=./token.txt --from-literal region=eu
  pass show db | berth create secret db --from-file password=/dev/stdin --overwrite")]
    Secret(NewSecret),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).multiple(true))]
struct NewSecret {
    /// The Secret's name, which kubectl's word `generic` may precede
    #[arg(value_name = "NAME", required = true, num_args = 1..=2)]
    words: Vec<String>,
    /// A file, whose name is the key unless one is given, or a folder of them. It is taken whole, with any final newline
    #[arg(long, value_name = "[KEY=]PATH", group = "source")]
    from_file: Vec<String>,
    /// A value. Other users of this machine can see it while the command runs
    #[arg(long, value_name = "KEY=VALUE", group = "source")]
    from_literal: Vec<String>,
    /// If the Secret exists, set these keys in it and keep its others
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(Options { what: What::Secret(options) }: Options) -> anyhow::Result<()> {
    let name = match &options.words[..] {
        [name] => name,
        [generic, name] if generic == "generic" => name,
        _ => return Err(bad_input("write `create secret NAME`, or `create secret generic NAME`")),
    };
    let data = gather(&options).map_err(bad_input)?;
    let session = options.cluster.session()?;
    let secret = Secret::new(&Key::new(session.namespace, name), SecretSpec { data });
    validate(&secret.clone().into()).map_err(|faults| bad_input(listed(faults)))?;
    match session.client.create(&secret).await {
        Err(error) if error.is_conflict() && options.overwrite => {
            session.client.patch::<SecretSpec>(&secret.key(), &json!({"spec": secret.spec})).await?;
            say!("{} configured", secret.reference());
        }
        Err(error) if error.is_conflict() => anyhow::bail!("{error}; --overwrite changes it"),
        created => say!("{} created", created?.reference()),
    }
    Ok(())
}

fn gather(options: &NewSecret) -> Result<SecretData, String> {
    let mut entries = Vec::new();
    for literal in &options.from_literal {
        let (key, value) = literal.split_once('=').ok_or("write --from-literal KEY=VALUE")?;
        entries.push((key.to_owned(), Sensitive::new(value)));
    }
    for source in &options.from_file {
        let (key, path) = source.split_once('=').map_or((None, &**source), |(key, path)| (Some(key), path));
        let failed = |error: std::io::Error| format!("cannot read {path}: {error}");
        let mut files = vec![Path::new(path).to_owned()];
        if key.is_none() && files[0].is_dir() {
            files = files[0].read_dir().and_then(|all| all.map(|entry| Ok(entry?.path())).collect()).map_err(failed)?;
            files.retain(|file| file.is_file());
        }
        for file in files {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            entries.push((key.unwrap_or(&name).to_owned(), read(&file)?));
        }
    }
    let mut data = SecretData::new();
    for (key, value) in entries {
        if data.insert(key.clone(), value).is_some() {
            return Err(format!("the key {key:?} is given twice"));
        }
    }
    Ok(data)
}

fn read(file: &Path) -> Result<Sensitive, String> {
    let mut bytes = Vec::new();
    let length =
        std::fs::File::open(file).and_then(|file| file.take(limits::RECORD_BYTES as u64).read_to_end(&mut bytes));
    let fault = match (length, String::from_utf8(bytes)) {
        (Err(error), _) => format!("cannot be read: {error}"),
        (Ok(limits::RECORD_BYTES), _) => format!("is larger than the limit of {} KiB", limits::RECORD_BYTES >> 10),
        (_, Err(_)) => "is not UTF-8, and a Secret holds text; encode it, as with base64".into(),
        (_, Ok(text)) => return Ok(Sensitive::new(text)),
    };
    Err(format!("{} {fault}", file.display()))
}
