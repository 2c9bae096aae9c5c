//! `berth diff`.

use std::time::Duration;

use serde_json::{Value, json};
use similar::{ChangeTag, TextDiff};

use super::apply::{self, Change};
use crate::api::LAST_APPLIED;
use crate::cli::connect::Cluster;
use crate::cli::select::Files;
use crate::cli::terminal::exit::{self, Exit};
use crate::cli::terminal::out::{self, Line, Tone};
use crate::yaml;

/// Unchanged lines shown around a change.
const CONTEXT: usize = 3;
/// After this long, a diff that is correct but not the shortest will do.
const LONGEST_SEARCH: Duration = Duration::from_secs(1);

/// Show what `apply` would change
///
/// Exits with 0 if nothing would, 1 if something would, and 2 or more on an error.
#[derive(clap::Args)]
#[command(mut_arg("paths", |paths| paths.required(true)), after_help = "Examples:
  berth diff -f manifests/")]
pub struct Options {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    match compare(options).await {
        Ok(lines) if lines.is_empty() => Ok(()),
        Ok(lines) => {
            lines.iter().for_each(out::print);
            Err(Exit::Silent(1).into())
        }
        Err(error) if exit::code_of(&error) == 1 => Err(exit::bad_input(format!("{error:#}"))),
        Err(error) => Err(error),
    }
}

async fn compare(options: Options) -> anyhow::Result<Vec<Line>> {
    let manifests = options.files.read(&options.cluster.for_manifests())?;
    Ok(apply::rehearse(&options.cluster.client()?, &manifests).await?.iter().flat_map(describe).collect())
}

fn describe(change: &Change) -> Vec<Line> {
    let mut lines = unified(&change.before.as_ref().map(comparable).unwrap_or_default(), &comparable(&change.after));
    if lines.is_empty() && change.alters(&["generation"]) {
        lines.push(Line::new(Tone::Accent, "@@ a value that is not shown would change @@"));
    }
    if !lines.is_empty() {
        let record = change.manifest.reference();
        let heading =
            |side| Line::new(Tone::Strong, format_args!("{side}/{}/{}", record.kind.singular(), record.key()));
        lines.splice(..0, ["--- live", "+++ applied"].map(heading));
    }
    lines
}

/// The part of a record that a manifest can change.
fn comparable(record: &Value) -> String {
    let mut metadata = record["metadata"].as_object().cloned().unwrap_or_default();
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.remove(LAST_APPLIED);
    }
    let kept = ["name", "namespace", "labels", "annotations", "finalizers", "ownerReferences"];
    metadata.retain(|field, value| kept.contains(&field.as_str()) && *value != json!({}));
    yaml::write(&json!({"kind": record["kind"], "metadata": metadata, "spec": record["spec"]}))
}

fn unified(before: &str, after: &str) -> Vec<Line> {
    let diff = TextDiff::configure().timeout(LONGEST_SEARCH).diff_lines(before, after);
    let mut lines = Vec::new();
    for hunk in diff.unified_diff().context_radius(CONTEXT).iter_hunks() {
        lines.push(Line::new(Tone::Accent, hunk.header()));
        for change in hunk.iter_changes() {
            let tone = match change.tag() {
                ChangeTag::Delete => Tone::Bad,
                ChangeTag::Insert => Tone::Good,
                ChangeTag::Equal => Tone::Plain,
            };
            lines.push(Line::new(tone, format_args!("{}{}", change.tag(), change.value().trim_end_matches('\n'))));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diff(before: &str, after: &str) -> String {
        let lines = |letters: &str| letters.chars().map(|letter| format!("{letter}\n")).collect::<String>();
        unified(&lines(before), &lines(after)).iter().map(|line| line.render(false) + "|").collect()
    }

    #[test]
    fn distant_changes_get_a_hunk_each() {
        assert_eq!(diff("abcdefghijk", "aXcdefghij"), "@@ -1,5 +1,5 @@| a|-b|+X| c| d| e|@@ -8,4 +8,3 @@| h| i| j|-k|");
        assert_eq!(diff("", "ab"), "@@ -0,0 +1,2 @@|+a|+b|");
        assert_eq!(diff("ab", "ab"), "");
    }
}
