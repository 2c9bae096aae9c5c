//! Tasks that append numbered records to their volumes, and the judge of what they leave.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::support::site::Site;

pub const COPIES: usize = 4;

/// A record is `NUMBER NODE/ALLOCATION/PID`. The file stays open, so a writer that has lost its mount still reaches the
/// disk, and it writes for a while after SIGTERM, so that a successor which starts early meets it.
const SCRIPT: &str = r#"
    set -e
    exec 3>> data/records 4>> "$ACKNOWLEDGED/$BERTH_INDEX"
    number=$(tail -n 1 data/records | cut -d ' ' -f 1)
    left=-1
    trap 'left=4' TERM
    while [ $left != 0 ]; do
        number=$((number + 1)) left=$((left - 1))
        record="$number $BERTH_NODE/$BERTH_ALLOC/$$"
        echo "$record" >&3
        echo "$record" >&4
        sleep 0.1
    done"#;

pub struct Writers {
    /// Outside every volume and node, with a file for each copy.
    folder: PathBuf,
}

impl Writers {
    /// Applies the Job `writer`, whose volumes are `writer-data-N`.
    pub fn start(site: &Site) -> Self {
        let folder = site.path("acknowledged");
        fs::create_dir(&folder).unwrap();
        let task = json!({
            "name": "main",
            "command": ["sh", "-c", SCRIPT],
            "env": {"ACKNOWLEDGED": folder},
            "mounts": [{"template": "data", "path": "data"}],
        });
        let template = json!({"name": "data", "spec": {"plugin": "disks", "capacity": "1Gi", "reclaim": "Delete"}});
        site.apply("Job", "writer", json!({"count": COPIES, "volumeTemplates": [template], "tasks": [task]}));
        Self { folder: folder.into() }
    }

    pub fn acknowledged(&self, copy: usize) -> String {
        fs::read_to_string(self.folder.join(copy.to_string())).unwrap_or_default()
    }

    pub fn acknowledged_on(&self, node: &str) -> usize {
        (0..COPIES).map(|copy| self.acknowledged(copy).matches(&format!(" {node}/")).count()).sum()
    }
}

/// Each names the first record at fault.
#[derive(Debug, PartialEq)]
pub enum Damage<'a> {
    Garbled(&'a str),
    Gap(&'a str),
    Repeat(&'a str),
    /// Its writer went on after another had begun.
    Interleaved(&'a str),
    /// It was acknowledged, and is not on the volume.
    Lost(&'a str),
}

#[derive(Debug, Default, PartialEq)]
pub struct History {
    pub records: usize,
    pub writers: usize,
    /// From one node to another.
    pub moves: usize,
}

pub fn judge<'a>(volume: &'a str, acknowledged: &'a str) -> Result<History, Damage<'a>> {
    let mut history = History::default();
    let mut writers = BTreeSet::new();
    let mut last = None;
    for record in volume.lines() {
        let (number, node, writer) = parse(record).ok_or(Damage::Garbled(record))?;
        if last != Some((node, writer)) && !writers.insert((node, writer)) {
            return Err(Damage::Interleaved(record));
        }
        history.records += 1;
        if number != history.records {
            return Err(if number > history.records { Damage::Gap(record) } else { Damage::Repeat(record) });
        }
        history.moves += usize::from(last.is_some_and(|(before, _)| before != node));
        last = Some((node, writer));
    }
    let kept: BTreeSet<_> = volume.lines().collect();
    match acknowledged.lines().find(|record| !kept.contains(record)) {
        Some(record) => Err(Damage::Lost(record)),
        None => Ok(History { writers: writers.len(), ..history }),
    }
}

fn parse(record: &str) -> Option<(usize, &str, &str)> {
    let (number, identity) = record.split_once(' ')?;
    let (node, writer) = identity.split_once('/')?;
    Some((number.parse().ok()?, node, writer))
}

#[test]
fn writers_that_take_turns_pass_even_if_the_last_record_was_never_acknowledged() {
    let history = judge("1 a/x\n2 a/x\n3 a/y\n4 b/z\n", "1 a/x\n3 a/y\n");
    assert_eq!(history, Ok(History { records: 4, writers: 3, moves: 1 }));
}

#[test]
fn a_gap_a_repeat_an_interleaving_and_a_loss_are_each_caught() {
    for (volume, acknowledged, damage) in [
        ("1 a/x\n3 b/y\n", "", Damage::Gap("3 b/y")),
        ("2 a/x\n", "", Damage::Gap("2 a/x")),
        ("1 a/x\n2 a/x\n2 b/y\n", "", Damage::Repeat("2 b/y")),
        ("1 a/x\n2 b/y\n3 a/x\n", "", Damage::Interleaved("3 a/x")),
        ("1 a/x\n2 a/y\n3 a/x\n", "", Damage::Interleaved("3 a/x")),
        ("1 a/x\n", "1 a/x\n2 a/x\n", Damage::Lost("2 a/x")),
        ("1 a/x\n2 b/y\n", "1 a/x\n2 a/x\n2 b/y\n", Damage::Lost("2 a/x")),
        ("1 a/x\n2\n", "", Damage::Garbled("2")),
    ] {
        assert_eq!(judge(volume, acknowledged), Err(damage));
    }
}
