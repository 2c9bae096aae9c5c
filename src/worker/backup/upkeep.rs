//! One round of a repository's upkeep.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use super::restic::Restic;
use super::{label, locks};
use crate::api::{Keep, Kind, Reason, Upkeep, check_name, limits};
use crate::store::backup::Backup;
use crate::worker::failure::{Doing, Failure, Result};
use crate::worker::office::Office;

const OPEN_WITHIN: Duration = Duration::from_secs(60);
/// The name under which the cluster's records are kept in a snapshot, and the tag of such snapshots.
const RECORDS_FILE: &str = "cluster.backup";
const RECORDS_TAG: &str = "berth.records";

pub fn keep_up(office: &Office, upkeep: &Upkeep) -> Result<()> {
    let restic = &Restic::new(&upkeep.repository)?;
    let locking = |words: &[&str]| locks::despite_stale_ones(restic, upkeep.is_alone, || restic.run(words));
    office.begin("opening the repository");
    open(restic, upkeep)?;

    // Space is freed first, since the repository may be too full to take the records.
    if !upkeep.forget.is_empty() {
        office.begin("removing backups");
        locking(&["forget"].into_iter().chain(upkeep.forget.iter().map(|id| id.as_str())).collect::<Vec<_>>())?;
    }
    if upkeep.prunes || !upkeep.forget.is_empty() {
        office.begin("pruning");
        locking(&["prune"])?;
    }
    if upkeep.saves_records {
        office.begin("saving the cluster's records");
        let own = label::tag("repository", upkeep.repository.uid);
        let saved = fetch_records(office)
            .and_then(|()| locking(&["backup", "--host", "berth", "--tag", RECORDS_TAG, "--tag", &own, RECORDS_FILE]));
        let _ = fs::remove_file(RECORDS_FILE);
        saved?;
        if let Some(keep) = upkeep.records_kept {
            let rules = rules(keep);
            let words = ["forget", "--prune", "--group-by", "", "--tag", &own]
                .into_iter()
                .chain(rules.iter().map(String::as_str));
            locking(&words.collect::<Vec<_>>())?;
        }
    }
    match &upkeep.list_after {
        Some(after) => list(office, restic, after),
        None => Ok(()),
    }
}

fn open(restic: &Restic, upkeep: &Upkeep) -> Result<()> {
    let Err(failure) = restic.text(&["cat", "config", "--no-lock"], Some(OPEN_WITHIN)) else { return Ok(()) };
    let said = failure.message.to_lowercase();
    let is_absent = ["no such file", "not exist", "not found", "404"].iter().any(|sign| said.contains(sign));
    match failure.reason {
        Reason::RepositoryUnreachable if is_absent && upkeep.may_initialise => {
            restic.text(&["init"], Some(OPEN_WITHIN)).map(|_| println!("initialised the repository"))
        }
        Reason::RepositoryUnreachable if is_absent => {
            let why = if upkeep.is_read_only { "it is readOnly" } else { "one has been there before" };
            Err(Failure {
                message: format!("there is no repository, and none is made since {why}: {}", failure.message),
                ..failure
            })
        }
        _ => Err(failure),
    }
}

/// Only a backup that is whole is saved.
fn fetch_records(office: &Office) -> Result<()> {
    let created = File::options().write(true).create(true).truncate(true).mode(0o600).open(RECORDS_FILE);
    created.and_then(|mut file| office.fetch_records(&mut file)).doing("fetch the cluster's records")?;
    Backup::verify(Path::new(RECORDS_FILE))
        .map(drop)
        .map_err(|error| Failure::new(format!("cannot fetch the cluster's records: {error}")))
}

fn rules(keep: Keep) -> Vec<String> {
    let rules = [("last", keep.last.max(1)), ("daily", keep.daily), ("weekly", keep.weekly), ("monthly", keep.monthly)];
    rules.into_iter().filter(|(_, count)| *count > 0).map(|(rule, count)| format!("--keep-{rule}={count}")).collect()
}

fn list(office: &Office, restic: &Restic, after: &str) -> Result<()> {
    office.begin("listing the backups");
    let mut page = BTreeMap::new();
    let mut has_more = false;
    restic.snapshots(&[], |listed| {
        let has_valid_names = |it: &crate::api::StoredBackup| {
            [&it.label.backup.namespace, &it.label.backup.name, &it.label.volume]
                .iter()
                .all(|name| check_name(Kind::Backup, name).is_ok())
        };
        page.extend(
            listed.backup().filter(|it| it.id.as_str() > after && has_valid_names(it)).map(|it| (it.id.clone(), it)),
        );
        has_more |= page.len() > limits::BACKUPS_PER_LISTING && page.pop_last().is_some();
    })?;
    println!("found {}", crate::words::counted(page.len(), "backup"));
    office.amend(|report| (report.backups, report.has_more) = (page.into_values().collect(), has_more));
    Ok(())
}
