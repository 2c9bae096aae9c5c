//! The reconcilers: every decision of the leader, as a pure function of the records, the leader's facts, and the time.
//!
//! It uses `api` and `view`, and stays away from `async`, clocks and ambient randomness. A reconciler takes one step
//! and is then run afresh: progress lives in the records, so a restart is just another pass.

mod affected;
mod allocation;
mod backup;
mod budget;
mod call;
mod call_wait;
mod cause;
mod clones;
mod cut_off;
mod deadline;
mod draft;
mod events;
mod facts;
mod fencing;
mod first_grant;
mod first_step;
mod halt;
mod identity;
#[cfg(test)]
mod invariants;
mod job;
mod join;
mod liveness;
mod loads;
mod moments;
mod needs;
mod node;
mod orders;
mod pause;
mod plugin;
mod pools;
mod reach;
mod recovery;
mod recovery_status;
mod repository;
mod retained;
mod retirement;
mod route;
mod scratch;
mod secret;
mod snapshot;
#[cfg(test)]
mod tests;
mod timetable;
mod transfer;
mod volume;
mod worker;

#[cfg(test)]
pub use affected::everything;
pub use affected::{Wakes, affected, everything_on_node, subjects_of};
pub use allocation::confirms_status;
pub use budget::{Cost, TxnLimit};
pub use call::Call;
pub use clones::{Circumstances, Contender, Recognition, identify, is_known_clone};
use draft::Draft;
pub use draft::{Step, Topic};
pub use events::Notice;
pub use facts::{CallSlots, CallState, Facts, Sighting};
pub use fencing::{NoAnswer, Purpose, SwitchCall, Switches};
pub use first_grant::first_grant;
pub use first_step::first_step;
pub use join::{Refusal, admit, node_with_key};
pub use liveness::{Journal, Presence, Verdict, heartbeat, judge};
pub use loads::Loads;
pub use moments::Moments;
pub use orders::{Audience, Item, awaits_attach, orders, stale_orders};
pub use volume::{folder_of, mixes_namespaces, sightings};
pub use worker::visit;

use crate::api::{Kind, Object, Ref, Timestamp, Uid};
use crate::view::View;

/// The next step for `subject`. New uids are derived from `seed`.
pub fn plan(view: &View, facts: &Facts, subject: &Ref, now: Timestamp, seed: Uid) -> Step {
    let mut draft = Draft::new(view, facts, subject, now, seed);
    match (subject.kind, view.object(subject)) {
        (Kind::Event, _) => events::trim(&mut draft),
        (_, Some(Object::Epoch(epoch))) => recovery::plan(&mut draft, &epoch),
        (_, Some(Object::Node(node))) => node::plan(&mut draft, &node),
        (_, Some(Object::FencePolicy(policy))) if !is_orphan(view, &Object::FencePolicy(policy.clone())) => {
            fencing::policy::plan(&mut draft, &policy)
        }
        (_, object) if view.is_recovering() && !object.as_ref().is_some_and(|it| recovery::leaves_alone(view, it)) => {
            recovery_status::plan(&mut draft, object);
        }
        (_, Some(Object::Allocation(allocation))) => allocation::plan(&mut draft, &allocation),
        (_, Some(object)) if is_orphan(view, &object) => {
            draft.delete(object);
            draft.leave_outcome();
        }
        (Kind::Volume, _) => volume::plan(&mut draft, &subject.key()),
        (Kind::Plugin, _) => plugin::plan(&mut draft, &subject.key()),
        (Kind::Job, _) => {
            if let Some(job) = view.jobs.get(&subject.key()).filter(|job| !job.is_deleting()) {
                job::plan(&mut draft, job);
            }
        }
        (_, Some(Object::Snapshot(snapshot))) => snapshot::plan(&mut draft, &snapshot),
        (_, Some(Object::Secret(secret))) => secret::plan(&mut draft, &secret),
        (_, Some(Object::Transfer(transfer))) => transfer::plan(&mut draft, &transfer),
        (_, Some(Object::Backup(backup))) => backup::plan(&mut draft, &backup),
        (_, Some(Object::Repository(repository))) => repository::plan(&mut draft, &repository),
        _ => {}
    }
    let step = draft.finish();
    #[cfg(test)]
    invariants::assert_hold(view, facts, subject, &step);
    step
}

/// Whether the record has owners, and all of them are gone.
fn is_orphan(view: &View, object: &Object) -> bool {
    let metadata = object.metadata();
    let exists = |owner: &crate::api::OwnerReference| {
        view.object(&owner.target(&metadata.namespace)).is_some_and(|found| found.metadata().uid == owner.uid)
    };
    !metadata.is_deleting() && !metadata.owner_references.is_empty() && !metadata.owner_references.iter().any(exists)
}
