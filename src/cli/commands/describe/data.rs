//! Transfers, backups and repositories.

use super::Sheet;
use crate::api::{Allocation, Backup, Keep, Repository, Transfer, Volume};
use crate::cli::terminal::time::from_now;
use crate::words::listed;

pub fn transfer(sheet: &mut Sheet, transfer: &Transfer) {
    let status = &transfer.status;
    sheet.field("Volume", &transfer.spec.volume);
    sheet.field("From", &transfer.spec.from);
    sheet.field("To", &transfer.spec.to);
    sheet.field("Phase", status.phase);
    sheet.optional("New disk in", status.target.as_ref().map(|name| format!("volume/{name}")));
    sheet.field("Switches with", listed(&status.companions));
    sheet.optional("Switched", status.switched_at.map(from_now));
    sheet.optional("Old disk in", status.previous.as_ref().map(|name| format!("volume/{name}")));
}

pub fn backup(sheet: &mut Sheet, backup: &Backup) {
    let (spec, status) = (&backup.spec, &backup.status);
    sheet.field("Volume", &spec.volume);
    sheet.field("Repository", &spec.repository);
    sheet.field("Method", spec.method);
    sheet.field("Phase", status.phase);
    sheet.optional("Id in restic", status.id.as_ref());
    sheet.optional("Taken", status.taken_at.map(from_now));
    sheet.optional("Size", status.size.map(|size| size.rounded()));
    sheet.optional("New data", status.added.map(|size| size.rounded()));
    consistency(sheet, status.consistent);
    sheet.optional("Verified", status.verified_at.map(from_now));
    sheet.optional("Verification failed", status.verification_failure.as_ref().map(|cause| &cause.message));
    sheet.field("Reclaim", spec.reclaim);
}

pub fn consistency(sheet: &mut Sheet, consistent: Option<bool>) {
    sheet.optional("Tasks paused", consistent.map(|is_so| if is_so { "yes" } else { "no" }));
}

pub fn repository(sheet: &mut Sheet, repository: &Repository, mut backups: Vec<Backup>) {
    let (spec, status) = (&repository.spec, &repository.status);
    sheet.field("URL", &spec.url);
    sheet.field("Secret", repository.secret());
    sheet.optional("Image", spec.image.as_ref());
    sheet.optional("Read-only", spec.read_only.then_some("yes"));
    sheet.optional("Records", spec.records.as_ref().map(|it| format!("{}, keeping {}", it.cron, kept(it.keep))));
    sheet.optional("Records last saved", status.last_records_time.map(from_now));
    sheet.optional("Records next saved", status.next_records_time.map(from_now));
    backups.sort_by_key(|backup| std::cmp::Reverse(backup.status.taken_at));
    let row = |backup: &Backup| {
        let taken = backup.status.taken_at.map(from_now).unwrap_or_default();
        [backup.key().to_string(), backup.spec.volume.to_string(), taken, backup.status.phase.to_string()]
    };
    sheet.table("Backups", ["NAME", "VOLUME", "TAKEN", "PHASE"], backups.iter().map(row));
}

fn kept(keep: Option<Keep>) -> String {
    let Some(Keep { last, daily, weekly, monthly }) = keep else { return "all".into() };
    let rules = [(last.max(1), "last"), (daily, "daily"), (weekly, "weekly"), (monthly, "monthly")];
    listed(rules.iter().filter(|(count, _)| *count > 0).map(|(count, rule)| format!("{count} {rule}")))
}

/// The fields of a Volume that are about its backups and Transfers.
pub fn of_volume(sheet: &mut Sheet, volume: &Volume) {
    sheet.optional("From backup", volume.spec.source.as_ref().and_then(|source| source.backup.as_ref()));
    sheet.optional("Transfer", volume.status.transfer.as_ref().map(|turn| &turn.name));
    if let Some(schedule) = &volume.spec.backups {
        sheet.field(
            "Backups",
            format_args!("{} to {}, keeping {}", schedule.cron, schedule.repository, kept(schedule.keep)),
        );
    }
    if let Some(times) = &volume.status.backups {
        sheet.optional("Last good backup", times.last_good.map(from_now));
        sheet.optional("Next backup", times.next.map(from_now));
        sheet.optional("Last verified", times.last_verified.map(from_now));
        sheet.optional("Next verification", times.next_verification.map(from_now));
    }
}

pub fn workers(sheet: &mut Sheet, workers: Vec<Allocation>) {
    let row = |worker: &Allocation| {
        let report = worker.status.work.as_deref().cloned().unwrap_or_default();
        let doing = report.failure.map_or(report.progress, |cause| cause.message);
        [worker.name().to_string(), worker.spec.node.to_string(), worker.status.phase.to_string(), doing]
    };
    sheet.table("Workers", ["ALLOCATION", "NODE", "PHASE", "LAST WORD"], workers.iter().map(row));
}
