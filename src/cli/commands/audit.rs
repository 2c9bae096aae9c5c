//! `berth audit`.

use serde_json::json;

use crate::api::{Name, Span};
use crate::cli::connect::Cluster;
use crate::cli::select;
use crate::cli::terminal::out::{Line, Table, note, say};
use crate::client::Call;
use crate::server::audit::{AUDIT_PATH, Entry};

/// List who changed or ran what, and who was refused, oldest first
///
/// It covers every namespace unless you name one with -n.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth audit job/db
  berth audit --token ci --since 24h -o json")]
pub struct Options {
    /// Only this record
    #[arg(value_name = "KIND/NAME")]
    record: Option<String>,
    /// Only what this token did
    #[arg(long, value_name = "NAME")]
    token: Option<Name>,
    /// Only what happened this recently
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
    /// Only the last so many entries
    #[arg(long, value_name = "N")]
    tail: Option<usize>,
    /// Print each entry as a line of JSON
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    // Controllers are in the trail, although they are not records.
    let spelled = |word: String| match word.starts_with("controller/") {
        true => Ok(word),
        false => select::one(&[word], &[], &Name::default()).map(|record| record.to_string()),
    };
    let call = Call::get(AUDIT_PATH)
        .with_any("record", options.record.map(spelled).transpose()?)
        .with_any("namespace", options.cluster.namespace.as_ref())
        .with_any("token", options.token)
        .with_any("since", options.since)
        .with_any("tail", options.tail);
    let entries: Vec<Entry> = options.cluster.client()?.json(call).await?;
    if options.output.is_some() {
        entries.iter().for_each(|entry| say!("{}", json!(entry)));
    } else if entries.is_empty() {
        note!("No entries found.");
    } else {
        let mut table = Table::new(["TIME", "TOKEN", "VERB", "NAMESPACE", "RECORD", "RESULT"]);
        entries.iter().for_each(|entry| table.row(cells(entry)));
        table.print();
    }
    Ok(())
}

fn cells(entry: &Entry) -> [Line; 6] {
    let or_none = |text: &str| if text.is_empty() { "<none>".into() } else { text.to_owned() };
    let mut result = entry.refused.map_or("allowed".into(), |status| format!("refused ({status})"));
    result.extend(entry.skipped.map(|count| format!(", after {count} refusals that were not kept")));
    [
        entry.time.to_string(),
        or_none(&entry.token),
        or_none(&entry.verb),
        or_none(&entry.namespace),
        or_none(&entry.record),
        result,
    ]
    .map(|text| Line::from(text).fitted(usize::MAX))
}
