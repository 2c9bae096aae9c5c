//! The rules of Transfers, Backups, Repositories and backup schedules.

use super::{Faults, Verdict, names, schedule, storage, within};
use crate::api::{
    BackupSchedule, BackupSpec, Keep, RepositorySpec, Size, TransferSpec, TransferTarget, folder_of_url, limits,
};

const BACKENDS: [&str; 8] = ["s3", "sftp", "rest", "b2", "azure", "gs", "swift", "rclone"];

pub(super) fn transfer(faults: &mut Faults, spec: &TransferSpec) {
    let TransferSpec { volume, from, to } = spec;
    faults.check("spec.volume", names::dns_name(volume));
    faults.unless(
        from.backup.is_none() || from.snapshot.is_none(),
        "spec.from",
        "takes `backup` or `snapshot`, not both",
    );
    faults.check_set("spec.from.backup", &from.backup, names::dns_name);
    faults.check_set("spec.from.snapshot", &from.snapshot, names::dns_name);
    let changes_something = *from != Default::default() || *to != TransferTarget::default();
    faults.unless(changes_something, "spec", "needs `from` or `to`");
    faults.check_set("spec.to.node", &to.node, names::dns_name);
    faults.check_set("spec.to.plugin", &to.plugin, names::dns_name);
    faults.check("spec.to.parameters", storage::csi_map(&to.parameters));
    faults.unless(to.capacity != Some(Size::default()), "spec.to.capacity", "must be above 0");
}

pub(super) fn backup(faults: &mut Faults, spec: &BackupSpec) {
    faults.check("spec.volume", names::dns_name(&spec.volume));
    faults.check("spec.repository", names::dns_name(&spec.repository));
}

pub(super) fn backup_schedule(faults: &mut Faults, at: &str, backups: &BackupSchedule) {
    faults.check(format_args!("{at}.repository"), names::dns_name(&backups.repository));
    schedule(faults, at, &backups.cron, backups.time_zone.as_deref());
    keep(faults, at, backups.keep);
    faults.check_set(format_args!("{at}.verify"), &backups.verify, |cron| {
        crate::api::next_occurrence(cron, None, super::SOME_DAY).map(drop).map_err(|error| error.to_string())
    });
}

fn keep(faults: &mut Faults, at: &str, keep: Option<Keep>) {
    let Some(Keep { last, daily, weekly, monthly }) = keep else { return };
    faults.unless(keep != Some(Keep::default()), format_args!("{at}.keep"), "needs a rule, such as {daily: 7}");
    for (rule, count) in [("last", last), ("daily", daily), ("weekly", weekly), ("monthly", monthly)] {
        faults.check(format_args!("{at}.keep.{rule}"), within(count, 0, limits::BACKUPS_KEPT));
    }
}

pub(super) fn repository(faults: &mut Faults, spec: &RepositorySpec) {
    faults.check("spec.url", url(&spec.url));
    faults.check("spec.secret", names::secret_reference(&spec.secret));
    faults.check_set("spec.image", &spec.image, |image| names::word(image, limits::PATH_BYTES));
    if let Some(records) = &spec.records {
        schedule(faults, "spec.records", &records.cron, records.time_zone.as_deref());
        keep(faults, "spec.records", records.keep);
        faults.unless(!spec.read_only, "spec.records", "cannot be saved in a repository that is readOnly");
    }
}

/// No message quotes the location, since it may hold a password.
fn url(url: &str) -> Verdict {
    if url.len() > limits::PATH_BYTES || url.contains(char::is_control) {
        return Err(format!("must be one line of at most {} bytes", limits::PATH_BYTES));
    }
    if folder_of_url(url).is_some() {
        return Ok(());
    }
    let Some((_, location)) = url.split_once(':').filter(|(backend, _)| BACKENDS.contains(backend)) else {
        return Err(format!("must be an absolute path, or begin with one of {}:", BACKENDS.join(":, ")));
    };
    let after_scheme = location.split_once("//").map_or(location, |(_, rest)| rest);
    if after_scheme.rsplit_once('@').is_some_and(|(login, _)| login.contains(':')) {
        return Err("must not hold a password; put it in the Secret, as RESTIC_REST_PASSWORD for example".into());
    }
    Ok(())
}
