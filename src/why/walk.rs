//! From a record down to the cause of its wait.

use super::question::{Question, Records};
use crate::api::{
    AllocationPhase, AllocationSpec, AttachmentPhase, Condition, ConditionStatus, ConditionType, CsiPlugin, JobSpec,
    JobType, Kind, Object, Reason, Ref,
};

/// Far more than any real chain, which crosses a plugin's job and ends within ten.
const MAX_HOPS: usize = 32;

/// One record in a chain of waits.
#[derive(Clone)]
pub struct Hop {
    pub record: Ref,
    pub object: Option<Object>,
    /// The condition that is false. A record that is missing, fine, or only in the way has none.
    pub wait: Option<Condition>,
}

impl Hop {
    pub fn reason(&self) -> Option<Reason> {
        self.wait.as_ref().map(|wait| wait.reason)
    }
}

pub struct Trail {
    pub hops: Vec<Hop>,
    /// The record, already in `hops`, that the last one waits for.
    pub circles_to: Option<Ref>,
}

impl Trail {
    /// The last hop that waits.
    pub fn cause(&self) -> Option<&Hop> {
        self.hops.iter().rfind(|hop| hop.wait.is_some())
    }
}

/// One trail for each different cause. None if there is no such record, and nothing is left of it.
pub fn trails(record: &Ref, records: &mut Records) -> Vec<Trail> {
    let Some(object) = records.object(record) else {
        return leftovers(record, records).into_iter().collect();
    };
    let hop = |wait| Hop { record: record.clone(), object: Some(object.clone()), wait };
    let mut trails = Vec::<Trail>::new();
    for condition in object.conditions().iter().filter(|condition| condition.status == ConditionStatus::False) {
        let trail = follow(vec![hop(Some(condition.clone()))], records);
        let cause = |trail: &Trail| trail.cause().map(|hop| (hop.record.clone(), hop.reason()));
        let is_summary = matches!(condition.reason, Reason::RollingOut) && !trails.is_empty();
        if !is_summary && trails.iter().all(|other| cause(other) != cause(&trail)) {
            trails.push(trail);
        }
    }
    if trails.is_empty() {
        trails.push(Trail { hops: vec![hop(None)], circles_to: None });
    }
    trails
}

/// A Job goes at once, and its allocations wind down without it.
fn leftovers(record: &Ref, records: &mut Records) -> Option<Trail> {
    if record.kind != Kind::Job {
        return None;
    }
    let copies = records.all::<AllocationSpec>(Question::CopiesOf(record.key()));
    let slowest =
        copies.into_iter().min_by_key(|copy| copy.status.conditions.reason().is_none_or(Reason::is_passing))?;
    let copy = Object::Allocation(slowest);
    let hops = vec![
        Hop { record: record.clone(), object: None, wait: None },
        Hop { record: copy.reference(), wait: unready(&copy), object: Some(copy) },
    ];
    Some(follow(hops, records))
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
        Reason::NodePluginUnavailable => ailing_instance(last.object.as_ref()?, records).or(named),
        _ => named,
    }
}

/// Whether the trouble of `other` is why `waiter` waits. A holder that crashes in a loop holds on all the same.
fn is_worth_following(waiter: &Hop, other: &Object) -> bool {
    use Reason::{DiskTaken, GrowsOffline, Retiring, StillNeeded, VolumeInUse, VolumeNameTaken};
    let is_leaving = other.metadata().is_deleting()
        || match other {
            Object::Attachment(attachment) => attachment.status.phase == AttachmentPhase::Detaching,
            Object::Allocation(allocation) => allocation.status.phase == AllocationPhase::Lost,
            _ => false,
        };
    let is_storage = |kind| matches!(kind, Kind::Volume | Kind::Snapshot);
    match waiter.reason() {
        // One is being copied from the other, which ends by itself.
        Some(StillNeeded) if is_storage(waiter.record.kind) && is_storage(other.kind()) => true,
        Some(VolumeInUse | StillNeeded | Retiring | VolumeNameTaken | DiskTaken | GrowsOffline) => is_leaving,
        _ => true,
    }
}

/// A ready copy stays on a draining node while its job has others down.
fn held_back_by(waiter: &Hop, stayer: &Object, records: &mut Records) -> Option<Ref> {
    let (Some(Reason::Draining), Object::Allocation(copy)) = (waiter.reason(), stayer) else { return None };
    let job = records.get::<JobSpec>(&copy.key().sibling(&copy.spec.job))?;
    (job.spec.r#type != JobType::Batch && !job.is_ready()).then(|| job.reference())
}

/// The condition names a Node or a Plugin, but what is wrong is one instance of that plugin on that node.
fn ailing_instance(waiter: &Object, records: &mut Records) -> Option<Ref> {
    let (node, plugins): (_, Vec<_>) = match waiter {
        Object::Allocation(user) => (&user.spec.node, user.spec.volumes.iter().map(|used| &used.plugin).collect()),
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
