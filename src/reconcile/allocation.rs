//! An Allocation's status, from its agent's reports, and the end of its record.

use std::time::Duration;

use super::cause::waiting_on;
use super::draft::{Draft, release};
use super::facts::Reported;
use super::identity::{self, Doubt};
use super::reach::{self, Absence};
use super::volume::{claim_of, wait_for_volume};
use super::{Topic, pause, recovery, retirement, worker};
use crate::api::{
    Allocation, AllocationPhase, AttachmentPhase, ConditionType, JobType, Kind, Reason, Ref, Standing, VolumeUse, Wait,
};
use crate::view::global;

pub fn plan(draft: &mut Draft, stored: &Allocation) {
    let node = draft.view.node(&stored.spec.node);
    let job = draft
        .view
        .jobs
        .get(&stored.key().sibling(&stored.spec.job))
        .filter(|job| stored.metadata.is_owned_by(job.uid()));
    let is_unwanted = match stored.is_worker() {
        true => !worker::has_owner(draft.view, stored) || worker::must_leave(draft.view, stored),
        false => job.is_none_or(|job| job.is_deleting()) || node.is_none(),
    };
    let absence = reach::absence(draft.view, &stored.spec.node);
    if absence.is_none() && !is_unwanted && !stored.is_deleting() && should_delay_status(draft, stored) {
        return;
    }

    let mut allocation = stored.clone();
    if is_unwanted {
        allocation.metadata.deletion_timestamp.get_or_insert(draft.now);
    }
    let verdict = take_in_evidence(draft, &mut allocation, absence.clone());
    let verdict = if allocation.is_deleting() {
        // A worker on a lost node may still have a repository locked, so its record is kept until the node is fenced.
        let is_remembered = job.is_some() || stored.assignment().is_some_and(|it| it.repository().is_some());
        Err(wind_down(draft, &mut allocation, verdict, absence, is_remembered))
    } else {
        verdict
    };
    pause::tend(draft, stored, &mut allocation);
    save(draft, stored, allocation, verdict);
}

/// Updates the status and takes no other step, for an allocation that recovery from a restore holds still.
pub fn update_status(draft: &mut Draft, stored: &Allocation) {
    let mut allocation = stored.clone();
    let absence = reach::absence(draft.view, &stored.spec.node);
    let verdict = take_in_evidence(draft, &mut allocation, absence);
    save(draft, stored, allocation, verdict);
}

fn save(draft: &mut Draft, stored: &Allocation, mut allocation: Allocation, verdict: Result<(), Wait>) {
    if stored.status.phase != AllocationPhase::Lost && allocation.status.phase == AllocationPhase::Lost {
        draft.warn(stored, "Lost", format!("node {} is lost or fenced", stored.spec.node));
    }
    draft.set_ready(&mut allocation, verdict);
    draft.save(stored, allocation);
}

/// Updates the status from what is known of the node, and says whether the allocation is ready.
fn take_in_evidence(draft: &mut Draft, allocation: &mut Allocation, absence: Option<Absence>) -> Result<(), Wait> {
    if allocation.status.phase.is_finished() {
        return allocation.status.conditions.verdict(ConditionType::Ready);
    }
    if let Some(absence) = absence {
        return Err(mark_absent(allocation, absence));
    }
    if let Some(wait) = doubt_after_restore(draft, allocation) {
        allocation.status.phase = AllocationPhase::Pending;
        mark_unhealthy(allocation, &wait);
        return Err(wait);
    }
    let verdict = observe(draft, allocation);
    let Some(node) = draft.view.node(&allocation.spec.node) else { return verdict };
    if allocation.status.phase == AllocationPhase::Running {
        allocation.status.address = node.status.machine.address.clone();
        allocation.status.ports = allocation.spec.tasks.iter().flat_map(|task| task.ports.clone()).collect();
    }
    if node.standing() != Standing::Failing || allocation.status.phase.is_finished() {
        return verdict;
    }
    // Whatever else fails on such a node is likely to fail for the same cause.
    let on_node = || waiting_on(draft, node, Reason::AgentFailing, "cannot do its work");
    if allocation.is_deleting() { Err(on_node()) } else { verdict.map_err(|_| on_node()) }
}

/// A restored record says what ran when the backup was taken, which counts only until the nodes have had time to dial.
fn doubt_after_restore(draft: &mut Draft, allocation: &Allocation) -> Option<Wait> {
    if !draft.view.is_recovering() || draft.facts.allocations.contains_key(&allocation.id()) {
        return None;
    }
    let remaining = recovery::LISTEN_FOR.saturating_sub(draft.facts.uptime);
    if !remaining.is_zero() {
        super::moments::wake_after(draft, remaining);
        return None;
    }
    let node = &allocation.spec.node;
    let message = format!("a backup was restored, and node {node} has not said that it runs this allocation");
    Some(Wait::new(Reason::Recovering, message))
}

/// Whether to put off updating a new allocation's status. Its first waits mostly end in moments, and storing each would
/// double the writes that its start takes.
fn should_delay_status(draft: &mut Draft, allocation: &Allocation) -> bool {
    if allocation.status.phase != AllocationPhase::Pending || draft.facts.allocations.contains_key(&allocation.id()) {
        return false;
    }
    let age = super::moments::since_placed(draft, allocation);
    let remaining = (Duration::from_millis(100) + draft.facts.lag() * 2).saturating_sub(age);
    if !remaining.is_zero() {
        draft.wake_at(draft.now + remaining.min(Duration::from_secs(5)));
    }
    !remaining.is_zero()
}

fn mark_absent(allocation: &mut Allocation, absence: Absence) -> Wait {
    if !matches!(absence.standing, Standing::InMassSilence | Standing::Failing) {
        allocation.status.phase = AllocationPhase::Lost;
    }
    mark_unhealthy(allocation, &absence.wait);
    absence.wait
}

fn mark_unhealthy(allocation: &mut Allocation, why: &Wait) {
    if let Some(plugin) = &mut allocation.status.plugin {
        plugin.healthy = false;
        plugin.message = why.message.clone();
    }
}

fn observe(draft: &mut Draft, allocation: &mut Allocation) -> Result<(), Wait> {
    let report = draft.facts.allocations.get(&allocation.id());
    if let Some(report) = report {
        let status = &mut allocation.status;
        let known = status.plugin.take().and_then(|plugin| plugin.fingerprint);
        status.phase = report.phase;
        status.prepared = report.prepared;
        status.mount_refused = report.mount_refused;
        status.tasks = report.tasks.clone();
        status.plugin = report.details.plugin.clone();
        if let Some(plugin) = &mut status.plugin {
            plugin.fingerprint = plugin.fingerprint.take().or(known);
        }
    }
    if !allocation.status.phase.is_finished()
        && let Some(doubt) = identity::doubt(draft, allocation)
    {
        let (Doubt::Harmful(wait) | Doubt::Early(wait)) = &doubt;
        mark_unhealthy(allocation, wait);
        if let Doubt::Harmful(wait) = doubt {
            return Err(wait);
        }
    }
    if allocation.status.phase == AllocationPhase::Pending && !allocation.is_deleting() {
        // The agent knows only that a volume is not there yet. The records say why.
        if let Some(wait) = wait_for_volumes(draft, allocation) {
            return Err(wait);
        }
    }
    match report.map(|report| report.details.waiting.as_deref()) {
        Some(None) if allocation.status.phase == AllocationPhase::Running => Ok(()),
        Some(None) if allocation.status.phase.is_finished() => {
            Err(Wait::new(Reason::Finished, format!("the allocation has ended: {}", allocation.status.phase)))
        }
        Some(Some(wait)) => Err(wait.clone()),
        Some(None) => Err(Wait::new(Reason::Starting, "the tasks are starting")),
        None if has_stale_wait(allocation) => Err(unreported(allocation)),
        None => allocation.status.conditions.verdict(ConditionType::Ready),
    }
}

/// Whether the status names a wait that [`observe`] has just found to be over.
fn has_stale_wait(allocation: &Allocation) -> bool {
    use Reason::{
        AgentFailing, NodePluginUnavailable, VolumeInUse, VolumeMissing, VolumeNotReady, WaitingForAttachment,
    };
    let is_pending = allocation.status.phase == AllocationPhase::Pending && !allocation.is_deleting();
    match allocation.status.conditions.reason() {
        Some(AgentFailing) => true,
        Some(WaitingForAttachment | VolumeMissing | VolumeNotReady | VolumeInUse | NodePluginUnavailable) => is_pending,
        // Any other report lists the tasks. Where none are listed, the wait has come from the records.
        Some(Reason::OrderUnreadable) => false,
        _ => is_pending && allocation.status.tasks.is_empty(),
    }
}

fn unreported(allocation: &Allocation) -> Wait {
    Wait::new(Reason::WaitingForAgent, format!("node {} has not reported on it yet", allocation.spec.node))
        .on(Ref::new(Kind::Node, &global(&allocation.spec.node)))
}

fn wait_for_volumes(draft: &mut Draft, allocation: &Allocation) -> Option<Wait> {
    allocation.spec.volumes.iter().find_map(|used| {
        let wait = wait_for_volume(draft, allocation, &used.name).err()?;
        draft.watch(Topic::Record(Ref::new(Kind::Volume, &allocation.key().sibling(&used.name))));
        Some(wait)
    })
}

/// Whether `report` only confirms that an ordinary allocation runs as its status says. Nearly all reports to a new leader
/// do, and they need no planning.
pub fn confirms_status(report: &Reported, allocation: &Allocation) -> bool {
    let status = &allocation.status;
    let of_status = Reported {
        phase: AllocationPhase::Running,
        tasks: status.tasks.clone(),
        prepared: status.prepared,
        mount_refused: status.mount_refused,
        details: Default::default(),
    };
    status.phase == AllocationPhase::Running && status.plugin.is_none() && allocation.is_ready() && *report == of_status
}

/// The status of an allocation that has just been placed.
pub fn initial_wait(draft: &Draft, allocation: &Allocation) -> Wait {
    let for_volume = allocation.spec.volumes.iter().find_map(|used| {
        let wait = wait_for_volume(draft, allocation, &used.name).err()?;
        let is_being_made = wait.reason == Reason::VolumeMissing && used.template.is_some();
        let message = format!("volume/{} is being made", used.name);
        Some(if is_being_made { Wait { reason: Reason::VolumeNotReady, message, ..wait } } else { wait })
    });
    for_volume.unwrap_or_else(|| unreported(allocation))
}

/// Takes the deletion of an allocation one step further, and returns what it waits for. The record is removed once the
/// allocation can have no further effect.
fn wind_down(
    draft: &mut Draft,
    allocation: &mut Allocation,
    verdict: Result<(), Wait>,
    absence: Option<Absence>,
    is_remembered: bool,
) -> Wait {
    let is_finished = allocation.status.phase.is_finished();
    let claim = allocation.spec.volumes.iter().find_map(|used| claim_of(draft.view, allocation, &used.name));
    if let Some(attachment) = claim {
        draft.watch(Topic::Record(attachment.reference()));
    }
    if is_finished {
        return match claim {
            Some(attachment) => {
                Wait::new(Reason::Stopping, "its volumes are being released").on(attachment.reference())
            }
            None => release(allocation),
        };
    }
    if let Some(absence) = absence {
        return match claim {
            Some(attachment) if attachment.status.phase == AttachmentPhase::Detaching => {
                waiting_on(draft, attachment, Reason::StillNeeded, "is being taken from it")
            }
            None if can_be_forgotten(draft, allocation, &absence, is_remembered) => release(allocation),
            _ => naming_lock(allocation, absence.wait),
        };
    }
    if allocation.spec.plugin().is_some() && !allocation.status.dismissed {
        match retirement::may_exit(draft, allocation) {
            Ok(()) => allocation.status.dismissed = true,
            Err(wait) => return wait,
        }
    }
    allocation.status.phase = AllocationPhase::Stopping;
    let is_about_stopping = |wait: &Wait| {
        matches!(
            wait.reason,
            Reason::Stopping
                | Reason::TaskBlocked
                | Reason::AgentFailing
                | Reason::MountFailed
                | Reason::NodePluginUnavailable
                | Reason::Settling
                | Reason::IdentityMismatch
                | Reason::OrderUnreadable
                | Reason::TaskRecordUnreadable
        )
    };
    verdict
        .err()
        .filter(is_about_stopping)
        .unwrap_or_else(|| Wait::new(Reason::Stopping, "its tasks have been told to stop"))
}

fn naming_lock(allocation: &Allocation, mut wait: Wait) -> Wait {
    let repository = allocation.assignment().and_then(|assignment| assignment.repository());
    wait.message.extend(repository.map(|it| format!("; it may still have repository {} locked", it.name)));
    wait
}

/// Whether the record of an allocation on an absent node may be removed. An agent that returns stops whatever it has no
/// order for, so the record of an allocation without a claim serves only to show what was lost.
fn can_be_forgotten(draft: &mut Draft, allocation: &Allocation, absence: &Absence, is_remembered: bool) -> bool {
    let node = global(&allocation.spec.node);
    let mut attachments = draft.view.attachments_on_node(&node).iter();
    let served = attachments.find(|a| allocation.spec.plugin().is_some_and(|role| role.name == a.spec.plugin));
    // A plugin instance stays while its node has Attachments of the plugin. If the node came back during a drain, no
    // other instance would be placed there to undo them.
    if let Some(attachment) = served.filter(|_| absence.standing != Standing::NeverJoined) {
        draft.watch(Topic::Record(attachment.reference()));
        return false;
    }
    // The allocation has lost its claims, but with such a volume its replacement waits until this record is removed.
    let is_in_the_way = |used: &VolumeUse| {
        let volume = draft.view.volumes.get(&allocation.key().sibling(&used.name));
        let is_exclusive = volume.is_some_and(|volume| volume.spec.access_mode.is_exclusive(used.read_only));
        used.ephemeral || allocation.spec.r#type == JobType::Batch && is_exclusive
    };
    match absence.standing {
        Standing::Unjudged
        | Standing::Heard
        | Standing::Failing
        | Standing::InMassSilence
        | Standing::FencedButHeard => false,
        Standing::Lost => {
            let is_draining = draft.view.nodes.get(&node).is_some_and(|node| node.is_draining());
            !is_remembered
                || !allocation.is_worker() && (is_draining || allocation.spec.volumes.iter().any(is_in_the_way))
        }
        Standing::NeverJoined | Standing::Fenced => true,
    }
}
