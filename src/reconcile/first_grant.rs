//! Grants a volume in the transaction that places its allocation, which spares a small job one wait for the disk.

use super::draft::{Draft, Step, Topic};
use super::{Cost, Facts, is_orphan, volume};
use crate::api::{AllocationSpec, AttachmentSpec, Object, Ref, Spec, Timestamp, Txn, Uid, digest};
use crate::view::View;

/// The step that a Volume would take next, if `placing` makes one allocation, and that step would grant it its only volume.
///
/// The step rests on the allocation, so it must be stored in the same transaction as `placing`. It has room to be.
pub fn first_grant(view: &View, facts: &Facts, placing: &Txn, now: Timestamp) -> Option<(Ref, Step)> {
    let mut allocations = placing.puts().filter_map(AllocationSpec::find_in);
    let allocation = allocations.next().filter(|it| it.metadata.resource_version == 0 && !it.is_worker())?;
    let ([used], None) = (allocation.spec.volumes.as_slice(), allocations.next()) else { return None };
    let key = allocation.key().sibling(&used.name);
    let stored = Object::Volume(view.volumes.get(&key).filter(|volume| volume.has_disk())?.clone());
    if view.is_recovering() || is_orphan(view, &stored) || !view.attachments_of_volume(&key).is_empty() {
        return None;
    }

    let subject = stored.reference();
    let seed = Uid::from_random(digest(&(allocation.uid(), &key)));
    let mut draft = Draft::new(view, facts, &subject, now, seed);
    draft.newcomer = Some(allocation);
    placing.puts().for_each(|object| draft.reserve(Cost::of(object)));
    draft.reserve(Cost { records: placing.guards.len(), bytes: 0 });
    volume::plan(&mut draft, &key);
    let step = draft.finish();

    let grants = step.txn.puts().filter_map(AttachmentSpec::find_in).any(|it| it.is_claimed_by(allocation.id()));
    let is_apart = step.txn.guards.iter().all(|(record, _)| placing.guards.iter().all(|(other, _)| other != record));
    // A Volume queues for a call slot in its job's turn, and the view cannot tell that job yet.
    let must_queue = step.topics.iter().any(|topic| matches!(topic, Topic::CallSlot(_)));
    #[cfg(test)]
    super::invariants::assert_hold(view, facts, &subject, &step);
    (is_apart && !must_queue && grants).then_some((subject, step))
}
