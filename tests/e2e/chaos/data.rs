//! Transfers and Backups of the writers' volumes, while the other faults strike.

use std::fs;

use berth::client::Call;
use fastrand::Rng;
use serde_json::{Value, json};

use super::fleet::{Fleet, path_of, within};
use super::records::COPIES;
use crate::support::cluster::text;
use crate::support::site::until;

/// Seconds for which one is followed. It goes on by itself after that.
const PATIENCE: u64 = 20;

fn create(fleet: &Fleet, kind: &str, name: &str, spec: Value) {
    let record = json!({"apiVersion": "berth.dev/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let collection = path_of(&format!("{}s", kind.to_lowercase()));
    fleet.ask_any(Call::post(collection).body(&record));
}

fn is_under_way(record: &Value) -> bool {
    !["Done", "Failed"].iter().any(|phase| record["status"]["phase"] == *phase)
}

/// Returns whether one has succeeded, now or earlier. No second one is begun while one is under way.
fn begin_and_follow(fleet: &Fleet, kind: &str, dice: &mut Rng, mut spec: Value) -> bool {
    let all = || fleet.list(&format!("{}s", kind.to_lowercase()));
    if all().is_some_and(|all| !all.iter().any(is_under_way)) {
        spec["volume"] = format!("writer-data-{}", dice.usize(..COPIES)).into();
        create(fleet, kind, &format!("chaos-{}", dice.u32(..)), spec);
    }
    within(PATIENCE, || all().is_some_and(|all| !all.iter().any(is_under_way)));
    all().is_some_and(|all| all.iter().any(|record| record["status"]["phase"] == "Done"))
}

pub fn transfer(fleet: &Fleet, dice: &mut Rng) -> bool {
    let to = json!({"parameters": {"tier": dice.u32(..).to_string()}});
    begin_and_follow(fleet, "Transfer", dice, json!({"to": to}))
}

pub fn back_up(fleet: &Fleet, dice: &mut Rng) -> bool {
    let method = if dice.bool() { "Live" } else { "Snapshot" };
    begin_and_follow(fleet, "Backup", dice, json!({"repository": "offsite", "method": method}))
}

/// Waits until all have ended, and deletes the disks that the Transfers have left.
pub fn conclude(fleet: &Fleet) {
    for kinds in ["transfers", "backups"] {
        until(&format!("the {kinds} have ended"), || {
            fleet.list(kinds).is_some_and(|all| !all.iter().any(is_under_way))
        });
    }
    let site = fleet.site.lock();
    for record in site.list("transfers").iter().chain(&site.list("backups")) {
        assert_eq!(record["status"]["phase"], "Done", "no fault is a cause to fail: {record}");
        if let Some(previous) = record["status"]["previous"].as_str() {
            site.run(&format!("delete volume/{previous}"));
        }
    }
    eprintln!("{} Transfers and {} Backups are done", site.list("transfers").len(), site.list("backups").len());
}

/// Each backup must be a beginning of what its volume holds in the end.
pub fn audit_backups(fleet: &Fleet) {
    let site = fleet.site.lock();
    for backup in site.list("backups") {
        let volume = text(&backup["spec"]["volume"]);
        let saved = site.restic("repository", &["dump", "--no-lock", &text(&backup["status"]["id"]), "/records"]);
        let disk = text(&site.get(&format!("volume/{volume}"))["status"]["externalId"]);
        let last = fs::read_to_string(fleet.cloud.data(&disk).join("records")).unwrap();
        assert!(!saved.is_empty() && last.starts_with(&saved), "{backup} is not of {volume}");
    }
}
