//! Follows waits from a record down to their cause.

use super::question::{Question, Records};
use crate::api::{
    AllocationPhase, AllocationSpec, AttachmentPhase, Condition, ConditionStatus, ConditionType, CsiPlugin, JobSpec,
    JobType, Kind, Object, Reason, Ref,
};

/// This is far more than any real chain needs. Even one that passes through a plugin's job ends within ten hops.
const MAX_HOPS: usize = 32;

/// One record in a chain of waits.
#[derive(Clone)]
pub struct Hop {
    pub record: Ref,
    pub object: Option<Object>,
    /// The condition that is false. It is `None` if the record is missing, is fine, or is only in another record's way.
    pub wait: Option<Condition>,
}

impl Hop {
    pub fn reason(&self) -> Option<Reason> {
        self.wait.as_ref().map(|wait| wait.reason)
    }
}

pub struct Trail {
    pub hops: Vec<Hop>,
    /// Set if the waits form a circle. It is the record, already in `hops`, that the last hop waits for.
    pub circles_to: Option<Ref>,
}

impl Trail {
    /// The last hop that waits.
    pub fn cause(&self) -> Option<&Hop> {
        self.hops.iter().rfind(|hop| hop.wait.is_some())
    }

    /// The records that exist, from the one asked about down to the cause.
    pub fn objects(&self) -> impl DoubleEndedIterator<Item = &Object> {
        self.hops.iter().filter_map(|hop| hop.object.as_ref())
    }
}

/// One trail for each different cause. The list is empty if there is no such record, and nothing is left of it.
pub fn trails(record: &Ref, records: &mut Records) -> Vec<Trail> {
    let Some(object) = records.object(record) else {
        return leftovers(record, records).into_iter().collect();
    };
    let hop = |wait| Hop { record: record.clone(), object: Some(object.clone()), wait };
    let mut trails = Vec::<Trail>::new();
    let mut unmet: Vec<_> = object.conditions().iter().filter(|it| it.status == ConditionStatus::False).collect();
    // Advice for another cause may restart the job, and so lose a volume that is being deleted. Skipped runs have the
    // same cause as the run that they wait for, and would be dropped as a repetition. A fence holds up no deletion.
    unmet.sort_by_key(|Condition { reason, .. }| {
        let is_beside_the_point = *reason == Reason::Fenced && is_leaving(&object);
        (is_beside_the_point, *reason != Reason::VolumeBeingDeleted, *reason != Reason::RunsSkipped)
    });
    let has_skipped_runs = unmet.iter().any(|condition| condition.reason == Reason::RunsSkipped);
    for condition in unmet {
        let trail = follow(vec![hop(Some(condition.clone()))], records);
        let cause = |trail: &Trail| trail.cause().map(|hop| (hop.record.clone(), hop.reason()));
        let is_summary = match condition.reason {
            Reason::RollingOut => condition.r#type != ConditionType::Ready && !trails.is_empty(),
            Reason::RunInProgress => has_skipped_runs,
            _ => false,
        };
        if !is_summary && trails.iter().all(|other| cause(other) != cause(&trail)) {
            trails.push(trail);
        }
    }
    if trails.is_empty() {
        trails.push(Trail { hops: vec![hop(None)], circles_to: None });
    }
    trails
}

/// The trail of a deleted Job. Its record is removed at once, while its allocations may still be winding down.
fn leftovers(record: &Ref, records: &mut Records) -> Option<Trail> {
    if record.kind != Kind::Job {
        return None;
    }
    let allocations = records.all::<AllocationSpec>(Question::AllocationsOf(record.key()));
    let slowest = allocations
        .into_iter()
        .min_by_key(|allocation| allocation.status.conditions.reason().is_none_or(Reason::is_short_lived))?;
    let allocation = Object::Allocation(slowest);
    let hops = vec![
        Hop { record: record.clone(), object: None, wait: None },
        Hop { record: allocation.reference(), wait: unready(&allocation), object: Some(allocation) },
    ];
    Some(follow(hops, records))
}

/// Whether the record is being deleted or detached.
pub fn is_leaving(object: &Object) -> bool {
    object.metadata().is_deleting()
        || matches!(object, Object::Attachment(it) if it.status.phase == AttachmentPhase::Detaching)
}

fn unready(object: &Object) -> Option<Condition> {
    object.conditions().get(ConditionType::Ready).filter(|ready| ready.status == ConditionStatus::False).cloned()
}

fn follow(mut hops: Vec<Hop>, records: &mut Records) -> Trail {
    while let Some(record) = next(&hops, records).filter(|_| hops.len() < MAX_HOPS) {
        if hops.iter().any(|hop| hop.record == record) {
            return Trail { hops, circles_to: Some(record) };
        }
        let object = records.object(&record);
        let matters = |object: &&Object| hops.last().is_some_and(|waiter| is_worth_following(waiter, object));
        let wait = object.as_ref().filter(matters).and_then(unready);
        hops.push(Hop { record, object, wait });
    }
    Trail { hops, circles_to: None }
}

fn next(hops: &[Hop], records: &mut Records) -> Option<Ref> {
    let (last, before) = hops.split_last()?;
    let Some(wait) = &last.wait else {
        return held_back_by(before.last()?, last.object.as_ref()?, records);
    };
    let named = wait.waiting_for.as_deref().filter(|record| record.kind != Kind::Epoch).cloned();
    match wait.reason {
        Reason::NodePluginUnavailable => unhealthy_instance(last.object.as_ref()?, records).or(named),
        Reason::MountDead | Reason::MountHung | Reason::MountReadOnly => {
            named.or_else(|| user_of_bad_mount(last.object.as_ref()?, wait.reason, records))
        }
        _ => named,
    }
}

/// Whether the wait of `other` is the reason why `waiter` waits. It is not if `other` is merely in the way: an
/// allocation keeps its volume whether or not it crashes in a loop.
fn is_worth_following(waiter: &Hop, other: &Object) -> bool {
    use Reason::{DiskTaken, GrowsOffline, Retiring, StillNeeded, VolumeInUse, VolumeNameTaken};
    let is_lost = matches!(other, Object::Allocation(it) if it.status.phase == AllocationPhase::Lost);
    let is_storage = |kind| matches!(kind, Kind::Volume | Kind::Snapshot);
    match waiter.reason() {
        // One record is the source of the other, and the copying ends by itself.
        Some(StillNeeded) if is_storage(waiter.record.kind) && is_storage(other.kind()) => true,
        Some(VolumeInUse | StillNeeded | Retiring | VolumeNameTaken | DiskTaken | GrowsOffline) => {
            is_leaving(other) || is_lost
        }
        // The volume waits for the job in turn, and an attachment's own wait has no bearing on the driver's warning.
        Some(Reason::VolumeBeingDeleted | Reason::DriverWarns | Reason::StatsFailing) => false,
        // These waits would be said to end by themselves, and the schedule shows that they have not.
        Some(Reason::SnapshotsOverdue) => {
            !matches!(other.conditions().reason(), Some(Reason::SnapshotPending | Reason::CallInProgress))
        }
        _ => true,
    }
}

/// The allocation that has the bad mount which an Attachment reports. Its job is the one to restart.
fn user_of_bad_mount(reporter: &Object, fault: Reason, records: &mut Records) -> Option<Ref> {
    let Object::Attachment(attachment) = reporter else { return None };
    let here = records.all::<AllocationSpec>(Question::AllocationsOn(attachment.spec.node.clone()));
    let mut users = here.iter().filter(|allocation| attachment.is_claimed_by(allocation.id()));
    let user =
        users.find(|user| user.status.conditions.reason().is_some_and(|it| it == fault || it == Reason::TaskBlocked));
    user.map(|user| user.reference())
}

/// The Job that holds up a drain. A ready allocation stays on a draining node while others of its Job are down.
fn held_back_by(waiter: &Hop, stayer: &Object, records: &mut Records) -> Option<Ref> {
    let (Some(Reason::Draining), Object::Allocation(allocation)) = (waiter.reason(), stayer) else { return None };
    let job = records.get::<JobSpec>(&allocation.key().sibling(&allocation.spec.job))?;
    (job.spec.r#type != JobType::Batch && !job.is_ready()).then(|| job.reference())
}

/// The plugin instance on the waiter's node that is unhealthy or retiring. The condition names a Node or a Plugin, but
/// that instance is the real cause.
fn unhealthy_instance(waiter: &Object, records: &mut Records) -> Option<Ref> {
    let (node, plugins): (_, Vec<_>) = match waiter {
        Object::Allocation(allocation) => {
            (&allocation.spec.node, allocation.spec.volumes.iter().map(|used| &used.plugin).collect())
        }
        Object::Attachment(attachment) => (&attachment.spec.node, vec![&attachment.spec.plugin]),
        _ => return None,
    };
    let here = records.all::<AllocationSpec>(Question::AllocationsOn(node.clone()));
    plugins.into_iter().find_map(|plugin| {
        let serves = |role: &CsiPlugin| role.name == *plugin && role.r#type.serves_node();
        let instances = here.iter().filter(|instance| instance.spec.plugin().is_some_and(serves));
        let best = instances.max_by_key(|instance| (instance.is_wanted(), instance.is_healthy_plugin()))?;
        (!best.is_wanted() || !best.is_healthy_plugin()).then(|| best.reference())
    })
}
