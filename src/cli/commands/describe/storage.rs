//! Plugins, volumes, attachments and snapshots.

use std::collections::BTreeSet;

use super::Sheet;
use crate::api::{
    Allocation, Attachment, Attempts, Claim, OnNodeLoss, Plugin, Pool, Size, Snapshot, Timeouts, Topology, Volume,
};
use crate::cli::terminal::time::from_now;
use crate::words::{counted, listed, pairs};

pub fn plugin(sheet: &mut Sheet, plugin: &Plugin, mut instances: Vec<Allocation>) {
    let spec = &plugin.spec;
    let status = &plugin.status;
    let known = |fact: Option<bool>| fact.map_or("not known yet", |fact| if fact { "yes" } else { "no" });
    sheet.field("Provider", format!("{} {}", status.provider, status.version).trim());
    sheet.field("Controllers", format_args!("{}/{} healthy", status.controllers_healthy, status.controllers_expected));
    sheet.field("Nodes", format_args!("{}/{} healthy", status.nodes_healthy, status.nodes_expected));
    sheet.field("Needs a controller", known(status.controller_required));
    sheet.field("Needs an attach", known(status.attach_required));
    let later: BTreeSet<_> =
        instances.iter().filter_map(Allocation::fingerprint).flat_map(|it| &it.later_capabilities).collect();
    let capabilities = status.capabilities.iter().map(ToString::to_string).chain(later.iter().map(ToString::to_string));
    sheet.field("Capabilities", listed(capabilities));
    let Timeouts { default, create, attach, detach, probe, start } = spec.timeouts;
    let create = create.map(|span| format!("create {span}, ")).unwrap_or_default();
    sheet.field(
        "Timeouts",
        format_args!("{create}attach {attach}, detach {detach}, probe {probe}, start {start}, others {default}"),
    );
    sheet.field("Probed every", spec.probe_interval);
    match spec.on_node_loss {
        OnNodeLoss::Wait => sheet.field("On node loss", "wait until the node is back or fenced"),
        OnNodeLoss::Detach if plugin.attaches() == Some(false) => sheet.field(
            "On node loss",
            "wait until the node is back or fenced; Detach does not apply, as the driver has no attach step",
        ),
        OnNodeLoss::Detach => sheet.field("On node loss", format_args!("detach after {}", spec.detach_after)),
    }
    sheet.field("Default parameters", pairs(&spec.volume_defaults.parameters));
    sheet.optional("Default secret", spec.volume_defaults.secret.as_ref());
    sheet.optional("Default node secret", spec.volume_defaults.node_secret.as_ref());
    sheet.field("Snapshot parameters", pairs(&spec.snapshot_defaults.parameters));
    sheet.optional("Snapshot secret", spec.snapshot_defaults.secret.as_ref());
    if !status.pools.is_empty() {
        // The fullest come first, as a long table is cut short.
        let mut pools: Vec<_> = status.pools.iter().collect();
        pools.sort_by_key(|pool| pool.free);
        let row = |pool: &Pool| {
            let place = if pool.topology.is_empty() { "anywhere".into() } else { pairs(&pool.topology) };
            [place, pool.free.rounded(), pairs(&pool.parameters)]
        };
        sheet.table("Pools", ["WHERE", "FREE", "PARAMETERS"], pools.into_iter().map(row));
    }

    instances.sort_by_key(|instance| (instance.is_healthy_plugin(), instance.spec.node.clone()));
    let row = |instance: &Allocation| {
        let r#type = instance.spec.plugin().map(|plugin| plugin.r#type.to_string()).unwrap_or_default();
        let version = instance.fingerprint().map(|print| print.version.to_string()).unwrap_or_default();
        [instance.key().to_string(), r#type, instance.spec.node.to_string(), version, health(instance)]
    };
    sheet.table("Instances", ["ALLOCATION", "TYPE", "NODE", "VERSION", "HEALTH"], instances.iter().map(row));
}

pub fn health(instance: &Allocation) -> String {
    let health = match &instance.status.plugin {
        Some(health) if health.healthy => "healthy".into(),
        Some(health) if !health.message.is_empty() => format!("unhealthy: {}", health.message),
        _ => format!("not answering ({})", instance.status.phase),
    };
    if instance.is_deleting() { format!("retiring, {health}") } else { health }
}

pub fn volume(sheet: &mut Sheet, volume: &Volume) {
    let spec = &volume.spec;
    let status = &volume.status;
    sheet.field("Plugin", &spec.plugin);
    sheet.field("Disk", volume.disk().map_or("none yet", AsRef::as_ref));
    match (status.capacity, spec.capacity) {
        (Some(real), Some(asked)) if real < asked => {
            sheet.field("Capacity", format_args!("{real}, growing to {asked}"))
        }
        (real, asked) => sheet.optional("Capacity", real.or(asked)),
    }
    if let Some(usage) = status.usage {
        let size = |bytes| Size::from_bytes(bytes).rounded();
        // The NFS driver, for one, measures the whole export.
        let is_shared = status.capacity.is_some_and(|capacity| !usage.is_of_disk_sized(capacity));
        sheet.optional(
            if is_shared { "Used of the storage" } else { "Used" },
            share(usage.used_bytes, usage.total_bytes, size),
        );
        sheet.optional("Inodes used", share(usage.used_inodes, usage.total_inodes, |count| count.to_string()));
    }
    sheet.field("Held by", if status.allocations.is_empty() { "nobody".into() } else { listed(&status.allocations) });
    sheet.field("Access mode", spec.access_mode);
    sheet.field("Mode", spec.mode);
    sheet.optional("File system", volume.fs_type());
    sheet.optional(
        "Mount flags",
        (!spec.mount_flags.is_empty()).then(|| counted(spec.mount_flags.len(), "flag") + ", not shown"),
    );
    sheet.optional("Owner", spec.owner.as_ref());
    sheet.field("Reclaim", spec.reclaim);
    sheet.field("Topology", topology(volume.topology()));
    sheet.field("Refused in", status.refused_in.iter().map(pairs).collect::<Vec<_>>().join("; "));
    sheet.field("May remain", status.may_remain.join("; "));
    sheet.field("Parameters", pairs(volume.parameters()));
    sheet.field("Mutable parameters", pairs(&status.mutable_parameters));
    sheet.optional("Secret", volume.secret());
    sheet.optional("Node secret", volume.node_secret());
    sheet.optional("Restored from", spec.source.as_ref().and_then(|source| source.snapshot.as_ref()));
    sheet.optional("Cloned from", spec.source.as_ref().and_then(|source| source.volume.as_ref()));
    sheet.optional(
        "Snapshots",
        spec.snapshots.as_ref().map(|schedule| format!("{}, keeping {}", schedule.cron, schedule.keep)),
    );
    sheet.optional("Last good snapshot", status.last_snapshot_time.map(from_now));
    sheet.optional("Next snapshot", status.next_snapshot_time.map(from_now));
    super::data::of_volume(sheet, volume);
    attempts(sheet, &status.call);
}

fn share(used: u64, total: u64, spell: impl Fn(u64) -> String) -> Option<String> {
    let percent = (u128::from(used) * 100).checked_div(total.into())?;
    Some(format!("{} of {} ({percent}%)", spell(used), spell(total)))
}

fn topology(alternatives: &[Topology]) -> String {
    alternatives.iter().map(pairs).collect::<Vec<_>>().join(" or ")
}

fn attempts(sheet: &mut Sheet, call: &Attempts) {
    let method = call.last.method().filter(|_| call.retry.count > 0);
    sheet.optional("Call", method.map(|method| format!("{method}, {}", counted(call.retry.count as usize, "attempt"))));
    sheet.optional("Last error", call.retry.last_error.as_ref().map(|error| &error.text));
    sheet.optional("Next try", call.retry.at.map(|retry| from_now(retry.at)));
}

fn claims(attachment: &Attachment) -> String {
    let describe_claim =
        |claim: &Claim| format!("{}{}", claim.allocation, if claim.read_only { " (read-only)" } else { "" });
    listed(attachment.status.claims.iter().map(describe_claim))
}

pub fn attachments(sheet: &mut Sheet, all: Vec<Attachment>) {
    let row = |attachment: &Attachment| {
        let spec = &attachment.spec;
        let phase = attachment.status.phase.to_string();
        [attachment.name().to_string(), spec.volume.to_string(), spec.node.to_string(), phase, claims(attachment)]
    };
    sheet.table("Attachments", ["NAME", "VOLUME", "NODE", "PHASE", "HELD BY"], all.iter().map(row));
}

pub fn attachment(sheet: &mut Sheet, attachment: &Attachment) {
    let spec = &attachment.spec;
    let status = &attachment.status;
    sheet.field("Volume", format_args!("{} (disk {})", spec.volume, spec.external_id));
    sheet.field("Node", format_args!("{} ({} to the storage)", spec.node, spec.storage_node));
    sheet.field("Plugin", format_args!("{}{}", spec.plugin, if spec.attach { "" } else { " (no attach step)" }));
    sheet.field("Phase", format_args!("{}{}", status.phase, if status.unmounted { ", unmounted" } else { "" }));
    sheet.field("Held by", claims(attachment));
    sheet.field("Access", format_args!("{}, {}", spec.shape.access_mode, spec.shape.mode));
    sheet.optional("Secret", spec.secret.as_ref());
    sheet.optional("Abandoned", spec.abandoned.then_some("yes"));
    attempts(sheet, &status.call);
}

pub fn snapshot(sheet: &mut Sheet, snapshot: &Snapshot) {
    let spec = &snapshot.spec;
    let status = &snapshot.status;
    sheet.optional("Volume", spec.volume.as_ref());
    sheet.optional("Plugin", snapshot.plugin());
    sheet.optional("Id in the storage", status.external_id.as_ref().or(spec.external_id.as_ref()));
    sheet.optional("Size", status.size);
    sheet.field("Ready to use", if status.ready_to_use { "yes" } else { "no" });
    super::data::consistency(sheet, status.consistent);
    sheet.field("Reclaim", spec.reclaim);
    sheet.optional("Topology", status.origin.as_ref().map(|origin| topology(&origin.topology)));
    sheet.optional("May remain", status.may_remain.then(|| format!("a snapshot named {}", snapshot.name_in_storage())));
    sheet.field("Parameters", pairs(&spec.parameters));
    sheet.optional("Secret", snapshot.secret());
    attempts(sheet, &status.call);
}
