//! `berth label`.

use anyhow::bail;
use serde_json::{Map, Value, json};

use crate::api::{Object, check_label};
use crate::cli::select::Selection;
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::say;
use crate::client::{Call, Client, path_of};

/// How often a record is read again because it has changed meanwhile.
const TRIES: usize = 20;

/// Set labels with KEY=VALUE, or remove them with KEY-
#[derive(clap::Args)]
#[command(
    override_usage = "berth label [OPTIONS] RECORDS... KEY=VALUE...",
    after_help = "Examples:
  berth label node/a rack=r1 ssd=true
  berth label jobs -l tier=db owner-
  berth label node a rack=r2 --overwrite"
)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Every record of the kind
    #[arg(long)]
    all: bool,
    /// Replace a label's value if it has another
    #[arg(long)]
    overwrite: bool,
}

pub async fn run(mut options: Options) -> anyhow::Result<()> {
    let mut changes = Map::new();
    // No record's name has an equals sign, or ends with a dash.
    for word in options.selection.take_words(|word| word.contains('=') || word.ends_with('-')) {
        let (key, value) =
            word.split_once('=').map_or((word.trim_end_matches('-'), None), |(key, value)| (key, Some(value)));
        check_label(key, value.unwrap_or_default()).map_err(bad_input)?;
        changes.insert(key.into(), json!(value));
    }
    if changes.is_empty() || options.selection.is_empty() {
        return Err(bad_input("give records and labels, as in `berth label node/a rack=r1`"));
    }
    let session = options.selection.cluster.session()?;
    let (records, missing) = options.selection.deliberate_targets(&session, options.all)?.fetch(&session).await?;
    if let Some(error) = missing.into_iter().next() {
        return Err(error.into());
    }
    records.iter().try_for_each(|record| check(record, &changes, options.overwrite))?;
    for record in records {
        let name = record.reference();
        label(&session.client, record, &changes, options.overwrite).await?;
        say!("{name} labelled");
    }
    Ok(())
}

fn check(record: &Object, changes: &Map<String, Value>, may_overwrite: bool) -> anyhow::Result<()> {
    let name = record.reference();
    for (key, old) in record.metadata().labels.iter() {
        let Some(new) = changes.get(key.as_str()).filter(|new| **new != old.as_str()) else { continue };
        if matches!(record, Object::Node(node) if node.status.machine.agent_labels.contains_key(key)) {
            bail!("{name} has the label {key} from its agent, which would set it again; change the agent's --label");
        }
        if !new.is_null() && !may_overwrite {
            bail!("{name} already has {key}={old}; pass --overwrite to replace it");
        }
    }
    Ok(())
}

async fn label(
    client: &Client,
    mut record: Object,
    changes: &Map<String, Value>,
    may_overwrite: bool,
) -> anyhow::Result<()> {
    let name = record.reference();
    for _ in 0..TRIES {
        let patch =
            json!({"metadata": {"labels": changes, "resourceVersion": record.metadata().resource_version.to_string()}});
        match client.json::<Value>(Call::merge_patch(path_of(&name), &patch)).await {
            Err(error) if error.code() == Some(409) => record = client.object(&name).await?,
            outcome => return Ok(outcome.map(drop)?),
        }
        check(&record, changes, may_overwrite)?;
    }
    bail!("{name} is changing too often; try again")
}
