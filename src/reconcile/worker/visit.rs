//! The worker through which `berth cp` and `berth exec` reach a volume.

use super::Post;
use super::order::{self, Order, disk_in_use};
use crate::api::{Allocation, Assignment, CreateOn, Name, Reason, Timestamp, Uid, Volume, Wait, WorkerRole};
use crate::reconcile::Facts;
use crate::reconcile::cause::waiting_on;
use crate::reconcile::draft::Draft;
use crate::reconcile::volume::{check_open, has_usable_disk};
use crate::view::{View, uid_key};

/// The worker that keeps `volume` mounted. If it is a new one, any controller may store it, since the leader still decides on the grant.
pub fn visit(view: &View, volume: &Volume, now: Timestamp, seed: Uid) -> Result<Allocation, Wait> {
    let (facts, subject) = (Facts::default(), volume.reference());
    let draft = &mut Draft::new(view, &facts, &subject, now, seed);
    check_open(volume)?;
    if let Some(owner) = volume.scratch_owner() {
        let owner = owner.target(&volume.metadata.namespace);
        return Err(Wait::new(Reason::Refused, format!("{subject} is a temporary volume of {owner}")));
    }
    let awaits_first_use = volume.spec.create_on == Some(CreateOn::FirstUse) && !volume.has_disk();
    if volume.is_deleting() || !has_usable_disk(view, volume) && !awaits_first_use {
        return Err(waiting_on(draft, volume, Reason::VolumeNotReady, "is not ready"));
    }
    if let Some(present) =
        view.workers_of(&uid_key(volume.uid())).iter().find(|it| it.has_role(WorkerRole::Visit) && it.is_wanted())
    {
        return Ok(Allocation::clone(present));
    }
    let order = Order { assignment: Assignment::Visit, disk: Some(disk_in_use(draft, volume)?), repository: None };
    order::make(draft, &Post::new(volume, WorkerRole::Visit, Name::default()), &order, &[])
}
