//! The rules of Volumes, Snapshots and Plugins, with CSI's limits on what is sent to a driver.

use super::{Faults, Verdict, at_least, at_most, names, schedule, within};
use crate::api::{
    Limit, PluginSpec, Size, SnapshotSpec, Strings, Timeouts, Topology, Volume, VolumeMode, VolumeSpec, limits,
};

pub(super) fn volume_record(faults: &mut Faults, record: &Volume) {
    volume(faults, "spec", &record.spec);
    let cloned = record.spec.source.as_ref().and_then(|source| source.volume.as_ref());
    faults.unless(cloned != Some(record.name()), "spec.source.volume", "a volume cannot be a clone of itself");
}

pub(super) fn volume(faults: &mut Faults, at: &str, spec: &VolumeSpec) {
    faults.check(format_args!("{at}.plugin"), names::dns_name(&spec.plugin));
    faults.check_set(format_args!("{at}.externalId"), &spec.external_id, external_id);
    faults.unless(spec.capacity != Some(Size::default()), format_args!("{at}.capacity"), "must be above 0");
    faults.check_set(format_args!("{at}.secret"), &spec.secret, names::secret_reference);
    faults.check_set(format_args!("{at}.nodeSecret"), &spec.node_secret, names::secret_reference);
    faults.check(format_args!("{at}.parameters"), csi_map(&spec.parameters));
    faults.check(format_args!("{at}.mutableParameters"), csi_map(&spec.mutable_parameters));
    faults.check(format_args!("{at}.context"), csi_map(&spec.context));
    file_system(faults, at, spec);
    if let Some(source) = &spec.source {
        let at = format_args!("{at}.source");
        let has_one = [&source.snapshot, &source.volume, &source.backup].into_iter().flatten().count() == 1;
        faults.unless(has_one, at, "needs exactly one of `snapshot`, `volume` and `backup`");
        faults.unless(spec.external_id.is_none(), at, "is for a new disk, and `externalId` adopts one that exists");
        faults.check_set(format_args!("{at}.snapshot"), &source.snapshot, names::dns_name);
        faults.check_set(format_args!("{at}.volume"), &source.volume, names::dns_name);
        faults.check_set(format_args!("{at}.backup"), &source.backup, names::dns_name);
        let is_writable = source.backup.is_none() || spec.access_mode.access().writers != Limit::None;
        faults.unless(
            is_writable,
            format_args!("{at}.backup"),
            "cannot be written to a volume whose accessMode only reads",
        );
    }
    if let Some(snapshots) = &spec.snapshots {
        let at = format_args!("{at}.snapshots");
        schedule(faults, at, &snapshots.cron, snapshots.time_zone.as_deref());
        faults.check(format_args!("{at}.keep"), within(snapshots.keep, 1, limits::SNAPSHOTS_KEPT));
        faults.check(format_args!("{at}.parameters"), csi_map(&snapshots.parameters));
    }
    if let Some(backups) = &spec.backups {
        super::data::backup_schedule(faults, &format!("{at}.backups"), backups);
    }
    for segments in &spec.topology {
        faults.check(format_args!("{at}.topology"), topology(segments));
    }
}

fn file_system(faults: &mut Faults, at: &str, spec: &VolumeSpec) {
    faults.check_set(format_args!("{at}.fsType"), &spec.fs_type, fs_type);
    faults.check_set(format_args!("{at}.owner"), &spec.owner, |owner| {
        let is_id = |id: &str| !id.starts_with('+') && id.parse::<u32>().is_ok_and(|id| id != u32::MAX);
        let is_owner = owner.split_once(':').is_some_and(|(uid, gid)| is_id(uid) && is_id(gid));
        if is_owner { Ok(()) } else { Err(format!("{owner:?} is not an owner; write numbers, like \"999:999\"")) }
    });
    let flag_bytes = spec.mount_flags.iter().map(|flag| flag.expose().len()).sum();
    faults.check(format_args!("{at}.mountFlags"), at_most(flag_bytes, limits::CSI_MAP_BYTES, "bytes"));
    for (index, flag) in spec.mount_flags.iter().enumerate() {
        faults.check(format_args!("{at}.mountFlags[{index}]"), names::line(flag.expose(), usize::MAX));
    }
    let fields = [
        ("fsType", spec.fs_type.is_some()),
        ("owner", spec.owner.is_some()),
        ("mountFlags", !spec.mount_flags.is_empty()),
    ];
    for (field, is_set) in fields {
        let fits = !is_set || spec.mode != VolumeMode::Block;
        faults.unless(fits, format_args!("{at}.{field}"), "is for a file system, and a Block volume has none");
    }
}

pub(super) fn snapshot(faults: &mut Faults, spec: &SnapshotSpec) {
    match (&spec.volume, &spec.plugin, &spec.external_id) {
        (Some(_), None, None) | (None, Some(_), Some(_)) => {}
        _ => faults.add("spec", "needs either `volume`, or both `plugin` and `externalId`"),
    }
    faults.check_set("spec.volume", &spec.volume, names::dns_name);
    faults.check_set("spec.plugin", &spec.plugin, names::dns_name);
    faults.check_set("spec.externalId", &spec.external_id, external_id);
    faults.check_set("spec.secret", &spec.secret, names::secret_reference);
    faults.check("spec.parameters", csi_map(&spec.parameters));
}

pub(super) fn plugin(faults: &mut Faults, spec: &PluginSpec) {
    let Timeouts { default, create, attach, detach, probe, start } = spec.timeouts;
    faults.check("spec.timeouts.create", create.map_or(Ok(()), |span| at_least(span, 1)));
    for (field, span) in
        [("default", default), ("attach", attach), ("detach", detach), ("probe", probe), ("start", start)]
    {
        faults.check(format_args!("spec.timeouts.{field}"), at_least(span, 1));
    }
    faults.check("spec.probeInterval", at_least(spec.probe_interval, 10));
    faults.check("spec.driftInterval", at_least(spec.drift_interval, 10));
    faults.check("spec.detachAfter", at_least(spec.detach_after, 1));
    faults.check("spec.maxConcurrentCalls", within(spec.max_concurrent_calls, 1, limits::CONCURRENT_CALLS));
    let defaults = &spec.volume_defaults;
    faults.check("spec.volumeDefaults.parameters", csi_map(&defaults.parameters));
    faults.check_set("spec.volumeDefaults.secret", &defaults.secret, names::secret_reference);
    faults.check_set("spec.volumeDefaults.fsType", &defaults.fs_type, fs_type);
    faults.check_set("spec.volumeDefaults.nodeSecret", &defaults.node_secret, names::secret_reference);
    let defaults = &spec.snapshot_defaults;
    faults.check("spec.snapshotDefaults.parameters", csi_map(&defaults.parameters));
    faults.check_set("spec.snapshotDefaults.secret", &defaults.secret, names::secret_reference);
}

fn external_id(id: &str) -> Verdict {
    names::line(id, limits::EXTERNAL_ID_BYTES)
}

fn fs_type(name: &str) -> Verdict {
    names::word(name, limits::CSI_STRING_BYTES)?;
    // Drivers run `mkfs.NAME`.
    if name.contains('/') { Err(format!("{name:?} is not a file system; write it like ext4")) } else { Ok(()) }
}

pub(super) fn csi_map(map: &Strings) -> Verdict {
    if map.contains_key("") {
        return Err("must not have an empty key".into());
    }
    at_most(map.iter().map(|(key, value)| key.len() + value.len()).sum(), limits::CSI_MAP_BYTES, "bytes")
}

fn topology(segments: &Topology) -> Verdict {
    if segments.is_empty() {
        return Err("an alternative needs at least one segment, such as {zone: a}".into());
    }
    csi_map(segments)?;
    // CSI's keys ignore case.
    let mut seen = std::collections::BTreeSet::new();
    segments.iter().try_for_each(|(key, value)| {
        names::qualified(&key.to_lowercase())?;
        names::line(value, 253).map_err(|fault| format!("the value of {key:?} {fault}"))?;
        if seen.insert(key.to_lowercase()) { Ok(()) } else { Err(format!("{key:?} is given twice; keys ignore case")) }
    })
}
