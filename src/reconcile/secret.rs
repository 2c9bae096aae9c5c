//! A Secret outlives a request to delete it while a detach or a deletion will need it.

use super::draft::{Draft, release};
use super::snapshot;
use crate::api::{Key, Reason, Ref, Secret, Wait};

pub fn plan(draft: &mut Draft, stored: &Secret) {
    let mut secret = stored.clone();
    let verdict = if !stored.is_deleting() {
        Ok(())
    } else if let Some(record) = needed_by(draft, &stored.key()) {
        Err(Wait::new(Reason::StillNeeded, format!("deletion waits: undoing {record} will need it")).on(record))
    } else {
        Err(release(&mut secret))
    };
    draft.set_ready(&mut secret, verdict);
    draft.save(stored, secret);
}

fn needed_by(draft: &mut Draft, secret: &Key) -> Option<Ref> {
    let view = draft.view;
    let attachments = view.attachments_using_secret(secret).iter().map(|attachment| attachment.reference());
    let volumes = view.volumes_using_secret(secret).iter().filter(|volume| volume.owes_deletion());
    let snapshots = view.snapshots_using_secret(secret).iter().filter(|record| snapshot::owes_deletion(record));
    let repositories = view.repositories_using_secret(secret).iter().filter(|repository| !repository.spec.read_only);
    let backups = repositories.flat_map(|repository| view.backups_in_repository(&repository.key()));
    let unforgotten = backups.filter(|backup| backup.may_owe_removal());

    draft.one_awaited(
        attachments
            .chain(volumes.map(|volume| volume.reference()))
            .chain(snapshots.map(|record| record.reference()))
            .chain(unforgotten.map(|backup| backup.reference())),
    )
}
