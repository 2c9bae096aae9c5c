//! Which records a command is about: `jobs`, `job db web`, `job/db vol/data`, a selector, or manifests.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use futures::StreamExt;

use super::connect::{Cluster, Session};
use super::terminal::exit::{self, Exit, bad_input};
use crate::api::selector::Selector;
use crate::api::{GROUP, Key, Kind, Name, Object, Ref};
use crate::client::{self, Query};
use crate::manifest::{self, Faults, Manifest, Namespace};
use crate::words::{counted, listed};

/// How many calls a command has under way at once.
pub const PARALLEL_CALLS: usize = 64;
/// What `all` stands for.
const ALL: [Kind; 10] = [
    Kind::Node,
    Kind::Plugin,
    Kind::Job,
    Kind::Allocation,
    Kind::Volume,
    Kind::Attachment,
    Kind::Snapshot,
    Kind::Transfer,
    Kind::Repository,
    Kind::Backup,
];

#[derive(Debug, clap::Args)]
pub struct Files {
    /// A manifest, a folder of them, or - for standard input; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Read subfolders too
    #[arg(short = 'R', long)]
    recursive: bool,
}

impl Files {
    pub fn read(&self, namespace: &Namespace) -> anyhow::Result<Vec<Manifest>> {
        manifest::read(&self.paths, self.recursive, namespace).map_err(refuse)
    }
}

/// Prints the faults, and gives the error to end with.
pub fn refuse(Faults(faults): Faults) -> anyhow::Error {
    const SHOWN: usize = 50;
    faults.iter().take(SHOWN).for_each(exit::complain);
    match faults.len().saturating_sub(SHOWN) {
        0 => Exit::Silent(2).into(),
        more => bad_input(format!("and {}", counted(more, "more fault"))),
    }
}

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// KIND[,KIND...] [NAME...], or KIND/NAME...
    #[arg(value_name = "RECORDS", required_unless_present = "paths", conflicts_with = "paths")]
    words: Vec<String>,
    /// Only records with these labels, such as 'tier=db,rack in (a,b)'
    #[arg(short = 'l', long, conflicts_with = "paths", value_parser = selector)]
    selector: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long, conflicts_with = "paths")]
    pub all_namespaces: bool,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    pub cluster: Cluster,
}

fn selector(text: &str) -> Result<String, String> {
    match text.parse::<Selector>() {
        // An unset shell variable must not select everything.
        Ok(selector) if selector.is_empty() => Err("the selector is empty".into()),
        Ok(_) => Ok(text.into()),
        Err(error) => Err(error.to_string()),
    }
}

#[derive(Debug, PartialEq)]
pub enum Targets {
    Named(Vec<Ref>),
    Matching(Vec<Query>),
}

impl Selection {
    pub fn targets(&self, session: &Session) -> anyhow::Result<Targets> {
        if !self.files.paths.is_empty() {
            let manifests = self.files.read(&self.cluster.for_manifests())?;
            return Ok(Targets::Named(manifests.iter().map(Manifest::reference).collect()));
        }
        let everywhere = Name::default();
        match parse(&self.words, if self.all_namespaces { &everywhere } else { &session.namespace })
            .map_err(bad_input)?
        {
            Targets::Matching(queries) => {
                Ok(Targets::Matching(queries.into_iter().map(|query| query.labelled(self.selector.clone())).collect()))
            }
            _ if self.selector.is_some() => Err(bad_input("give names or a selector, not both")),
            _ if self.all_namespaces => Err(bad_input("a name is looked up in one namespace; use -n in place of -A")),
            named => Ok(named),
        }
    }

    /// For commands that do more than look: a bare kind means all of its records only with `--all`.
    pub fn deliberate_targets(&self, session: &Session, all: bool) -> anyhow::Result<Targets> {
        match self.targets(session)? {
            Targets::Matching(_) if !all && self.selector.is_none() => {
                Err(bad_input("give a name, a selector or --all"))
            }
            Targets::Named(_) if all => Err(bad_input("give names or --all, not both")),
            targets => Ok(targets),
        }
    }

    /// The names in `WORD NAME...` or `WORD/NAME...`, if the selection is of that word, which is not a kind.
    pub fn names_after(&self, word: &str) -> Option<Vec<&str>> {
        match self.words.split_first()? {
            (first, names) if first == word => Some(names.iter().map(String::as_str).collect()),
            _ => self.words.iter().map(|it| it.strip_prefix(word)?.strip_prefix('/')).collect(),
        }
    }

    /// Takes out the words that are not about records.
    pub fn take_words(&mut self, is_other: impl Fn(&str) -> bool) -> Vec<String> {
        self.words.extract_if(.., |word| is_other(word)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.words.is_empty() && self.files.paths.is_empty()
    }

    pub fn has_selector(&self) -> bool {
        self.selector.is_some()
    }

    pub fn says_all_kinds(&self) -> bool {
        self.words.first().is_some_and(|kinds| kinds.split(',').any(|kind| kind == "all"))
    }
}

impl Targets {
    /// Returns the records that exist, and the server's error for each name that has no record.
    pub async fn fetch(&self, session: &Session) -> client::Result<(Vec<Object>, Vec<client::Error>)> {
        let mut found = Vec::new();
        let mut missing = Vec::new();
        match self {
            Self::Matching(queries) => {
                for query in queries {
                    found.extend(session.client.objects(query).await?);
                }
            }
            Self::Named(records) => {
                let calls = futures::stream::iter(records).map(|record| session.client.object(record));
                let mut answers = calls.buffered(PARALLEL_CALLS);
                while let Some(answer) = answers.next().await {
                    match answer {
                        Err(error) if error.is_not_found() => missing.push(error),
                        answer => found.push(answer?),
                    }
                }
            }
        }
        Ok((found, missing))
    }
}

fn parse(words: &[String], namespace: &Name) -> Result<Targets, String> {
    let Some((first, names)) = words.split_first() else { return Ok(Targets::Named(Vec::new())) };
    let mut records = Vec::new();
    if words.iter().any(|word| word.contains('/')) {
        for word in words {
            let (kind, name) = word.split_once('/').ok_or("write every record as KIND/NAME, or none")?;
            records.push(record(kind_named(kind)?, name, namespace)?);
        }
    } else {
        let mut kinds = Vec::new();
        for kind in first.split(',') {
            kinds.extend(if kind == "all" { ALL.to_vec() } else { vec![kind_named(kind)?] });
        }
        let kinds = distinct(kinds).into_iter();
        if names.is_empty() {
            return Ok(Targets::Matching(kinds.map(|kind| Query::all(kind).within(namespace)).collect()));
        }
        for kind in kinds {
            for name in names {
                records.push(record(kind, name, namespace)?);
            }
        }
    }
    Ok(Targets::Named(distinct(records)))
}

fn distinct<T: Clone + Ord>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

fn kind_named(word: &str) -> Result<Kind, String> {
    let name = word.strip_suffix(GROUP).and_then(|rest| rest.split('.').next()).unwrap_or(word);
    Kind::from_name(name).ok_or_else(|| match manifest::nearest_kind(name) {
        Some(meant) => format!("unknown kind {word:?}; did you mean {}?", meant.plural()),
        None if name.trim_end_matches('s') == "controller" => {
            "controllers are not records; see `berth get controllers`, and the log of one that is down".into()
        }
        None => {
            let served = Kind::ALL.iter().map(|kind| kind.plural()).filter(|name| Kind::from_name(name).is_some());
            format!("unknown kind {word:?}; the kinds are {}", listed(served))
        }
    })
}

fn record(kind: Kind, name: &str, namespace: &Name) -> Result<Ref, String> {
    if name.is_empty() || name.contains('/') {
        return Err(format!("{name:?} is not the name of a {}; a namespace is given with -n", kind.singular()));
    }
    Ok(Ref::new(kind, &if kind.is_namespaced() { Key::new(namespace.clone(), name) } else { Key::global(name) }))
}

/// Reads `KIND/NAME`, `KIND NAME`, or a bare name of the first of `kinds`. With no `kinds`, any is accepted.
pub fn one(words: &[String], kinds: &[Kind], namespace: &Name) -> anyhow::Result<Ref> {
    let targets = match (words, kinds.first()) {
        ([name], Some(kind)) if !name.contains('/') => return record(*kind, name, namespace).map_err(bad_input),
        _ => parse(words, namespace).map_err(bad_input)?,
    };
    match targets {
        Targets::Named(mut records) if records.len() == 1 && (kinds.is_empty() || kinds.contains(&records[0].kind)) => {
            Ok(records.remove(0))
        }
        _ if kinds.is_empty() => Err(bad_input("name one record, as KIND/NAME")),
        _ => {
            let forms: Vec<_> = kinds.iter().map(|kind| format!("{}/NAME", kind.singular())).collect();
            Err(bad_input(format!("name one record, as {}", forms.join(" or "))))
        }
    }
}

/// One query for each kind, as narrow as it can be while it still matches all the records of that kind.
pub fn covering<'a>(records: impl IntoIterator<Item = &'a Ref>) -> Vec<Query> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    records.into_iter().for_each(|record| by_kind.entry(record.kind).or_default().push(record));
    let query = |(kind, records): (Kind, Vec<&Ref>)| match records[..] {
        [only] => Query::one(only),
        [first, ..] if records.iter().all(|record| record.namespace == first.namespace) => {
            Query::all(kind).within(&first.namespace)
        }
        _ => Query::all(kind),
    };
    by_kind.into_iter().map(query).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<String, String> {
        Ok(match parse(&line.split(' ').map(String::from).collect::<Vec<_>>(), &"ns".into())? {
            Targets::Named(records) => listed(records.iter().map(|record| format!("{}:{}", record.kind, record.key()))),
            Targets::Matching(queries) => listed(queries.iter().map(|query| query.kind)),
        })
    }

    #[test]
    fn records_are_named_as_for_kubectl() {
        assert_eq!(read("jobs,vol,job").unwrap(), "Job, Volume");
        assert_eq!(read("Job a b").unwrap(), "Job:ns/a, Job:ns/b");
        assert_eq!(read("job.berth.dev/a no/b jobs/a").unwrap(), "Job:ns/a, Node:b");
    }

    #[test]
    fn an_empty_name_never_means_every_record() {
        for line in ["job/", "job ", "job/a/b", "job/a b"] {
            assert!(read(line).is_err(), "{line}");
        }
        assert_eq!(read("volmes").unwrap_err(), "unknown kind \"volmes\"; did you mean volumes?");
    }
}
