//! `berth diff`.

use serde_json::{Value, json};

use super::apply::{self, Change};
use crate::api::LAST_APPLIED;
use crate::cli::connect::Cluster;
use crate::cli::select::Files;
use crate::cli::terminal::exit::{self, Exit};
use crate::cli::terminal::out::{self, Line, Tone};
use crate::yaml;

/// Unchanged lines shown around a change.
const CONTEXT: usize = 3;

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
    let edits = edits(&before.lines().collect::<Vec<_>>(), &after.lines().collect::<Vec<_>>());
    let mut hunks: Vec<std::ops::Range<usize>> = Vec::new();
    for (at, _) in edits.iter().enumerate().filter(|(_, (mark, _))| *mark != ' ') {
        let around = at.saturating_sub(CONTEXT)..edits.len().min(at + CONTEXT + 1);
        match hunks.last_mut() {
            Some(last) if last.end >= around.start => last.end = around.end,
            _ => hunks.push(around),
        }
    }
    let mut lines = Vec::new();
    for hunk in hunks {
        let side = |other_mark| {
            let count = |edits: &[(char, &str)]| edits.iter().filter(|(mark, _)| *mark != other_mark).count();
            let length = count(&edits[hunk.clone()]);
            format!("{},{length}", count(&edits[..hunk.start]) + length.min(1))
        };
        lines.push(Line::new(Tone::Accent, format_args!("@@ -{} +{} @@", side('+'), side('-'))));
        lines.extend(edits[hunk].iter().map(|(mark, text)| {
            let tone = match mark {
                '-' => Tone::Bad,
                '+' => Tone::Good,
                _ => Tone::Plain,
            };
            Line::new(tone, format_args!("{mark}{text}"))
        }));
    }
    lines
}

/// Every line, marked as kept, removed or added, by the longest common subsequence.
fn edits<'a>(before: &[&'a str], after: &[&'a str]) -> Vec<(char, &'a str)> {
    /// Past this many pairs of lines, the differing middle is shown as replaced whole.
    const MAX_PAIRS: usize = 16 << 20;
    let marked = |mark, lines: &[&'a str]| lines.iter().map(|line| (mark, *line)).collect::<Vec<_>>();
    let head = before.iter().zip(after).take_while(|(old, new)| old == new).count();
    let tail = before[head..].iter().rev().zip(after[head..].iter().rev()).take_while(|(old, new)| old == new).count();
    let (old, new) = (&before[head..before.len() - tail], &after[head..after.len() - tail]);
    let mut edits = marked(' ', &before[..head]);
    let (mut i, mut j) = (0, 0);
    if old.len() * new.len() <= MAX_PAIRS {
        let mut common = vec![vec![0u16; new.len() + 1]; old.len() + 1];
        for i in (0..old.len()).rev() {
            for j in (0..new.len()).rev() {
                common[i][j] =
                    if old[i] == new[j] { common[i + 1][j + 1] + 1 } else { common[i + 1][j].max(common[i][j + 1]) };
            }
        }
        while i < old.len() && j < new.len() {
            let edit = match common[i + 1][j] >= common[i][j + 1] {
                _ if old[i] == new[j] => (' ', old[i]),
                true => ('-', old[i]),
                false => ('+', new[j]),
            };
            (i, j) = (i + usize::from(edit.0 != '+'), j + usize::from(edit.0 != '-'));
            edits.push(edit);
        }
    }
    [edits, marked('-', &old[i..]), marked('+', &new[j..]), marked(' ', &before[before.len() - tail..])].concat()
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
