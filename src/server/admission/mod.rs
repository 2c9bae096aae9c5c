//! Users' writes: each is decided against the view, and stored under a guard on the revision that it rests on.
//!
//! It knows nothing of HTTP, so the simulation runs the same code as the API.

mod allowed;
mod apply;
pub(super) mod editors;
mod fencing;
mod neighbours;
mod patch;
mod rules;
mod undelete;

pub use patch::Patch;
pub use rules::place;

use super::error::{ApiError, Result};
use crate::api::{Metadata, Need, Object, Ref, Revision, Txn, Uid, parse, parse_with_status};
use crate::cache::Cluster;
use crate::server::audit::{Action, Entry, Witness};
use crate::store::{Outcome, Store, StoreError};

/// How often a write is tried. It is repeated only when another write to the record was stored first, so only a very
/// busy record reaches this limit.
const TRIES: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// Decide, and store nothing.
    pub dry_run: bool,
    pub half: Half,
    /// The write is held to what `editors` allows.
    pub by_editor: bool,
    /// Notes the write in the audit trail, in the same transaction.
    pub witness: Option<&'a Witness>,
}

/// The part of a record that a write may change. The other part is kept as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Half {
    /// The spec and the metadata.
    #[default]
    Spec,
    Status,
}

impl Half {
    /// Parses a record. Unless the write is to the status, the status is ignored, even if it is invalid.
    pub fn read(self, target: &Ref, record: serde_json::Value) -> Result<Object> {
        let read = if self == Self::Status { parse_with_status } else { parse };
        read(target.kind, record).map_err(|faults| ApiError::invalid(target, faults))
    }
}

/// What the stored record must match for a write to go ahead. A field that is zero is not checked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Preconditions {
    pub uid: Uid,
    pub resource_version: Revision,
}

impl From<&Metadata> for Preconditions {
    fn from(metadata: &Metadata) -> Self {
        Self { uid: metadata.uid, resource_version: metadata.resource_version }
    }
}

/// The record as the write left it, not yet redacted.
#[derive(Clone, Debug)]
pub struct Admitted {
    pub object: Object,
    pub created: bool,
    pub warnings: Vec<String>,
}

pub async fn create(cluster: &Cluster, mut object: Object, options: Options<'_>) -> Result<Admitted> {
    rules::default_namespace(&mut object);
    let metadata = object.metadata_mut();
    metadata.uid = Uid::default();
    metadata.resource_version = 0;
    let target = object.reference();
    let write = edit(cluster, &target, options, |old| match old {
        None => Ok(object.clone()),
        // Berth made this Plugin because a Job names it. Creating it still succeeds, because it must not matter whether
        // the Job or the Plugin is applied first.
        Some(Object::Plugin(plugin)) if plugin.status.implicit && !plugin.is_deleting() => Ok(object.clone()),
        Some(old) => Err(ApiError::already_exists(&target, old.metadata().is_deleting())),
    });
    Ok(Admitted { created: true, ..write.await? })
}

/// Replaces the record. If `object` carries a resource version, the stored record must still have that version.
pub async fn update(cluster: &Cluster, mut object: Object, options: Options<'_>) -> Result<Admitted> {
    rules::default_namespace(&mut object);
    let target = object.reference();
    edit(cluster, &target, options, |old| existing(&target, old).map(|_| object.clone())).await
}

pub async fn patch(cluster: &Cluster, target: &Ref, patch: &Patch, options: Options<'_>) -> Result<Admitted> {
    edit(cluster, target, options, |old| patch.on_record(target, old, options.half)).await
}

/// Marks the record as deleted. It is removed at once unless it has finalizers.
pub async fn delete(
    cluster: &Cluster,
    target: &Ref,
    expected: Preconditions,
    options: Options<'_>,
) -> Result<Admitted> {
    store(cluster, target, options, |old| {
        let old = existing(target, old)?;
        if options.by_editor {
            editors::check_use(&cluster.view(), old)?;
        }
        let time = cluster.view().deletion_time(target, cluster.clock().now());
        let admitted = rules::deleted(old, expected, time)?;
        // Deleting a Node drains it, so the same check applies as for a drain. A node that is not heard is exempt,
        // because its jobs are down already.
        if let (Object::Node(old), Object::Node(new)) = (old, &admitted.object)
            && old.is_heard()
        {
            let faults = neighbours::stranded_by_drain(&cluster.view(), old, new);
            if !faults.is_empty() {
                return Err(ApiError::invalid(target, faults));
            }
        }
        Ok(admitted)
    })
    .await
}

/// Writes what `change` makes of the stored record. `change` is called again if the record changes meanwhile.
pub async fn edit(
    cluster: &Cluster,
    target: &Ref,
    options: Options<'_>,
    change: impl Fn(Option<&Object>) -> Result<Object>,
) -> Result<Admitted> {
    store(cluster, target, options, |old| {
        let mut new = change(old)?;
        rules::place(&mut new, target)?;
        let mut admitted = match (old, options.half) {
            (_, Half::Status) => return rules::with_status(existing(target, old)?, &new),
            (Some(old), Half::Spec) => rules::updated(old, new)?,
            (None, Half::Spec) => rules::created(new, cluster.new_uid(), cluster.clock().now())?,
        };
        rules::note_secret_change(old, &mut admitted.object, cluster.clock().now());
        fencing::hand_over(old, &mut admitted.object);
        undelete::apply(&cluster.view(), &mut admitted.object)
            .map_err(|fault| ApiError::invalid(target, vec![fault]))?;
        // This comes first, since a refusal for the sake of a neighbour may name a record of another namespace.
        if options.by_editor {
            editors::check_write(&cluster.view(), old, &admitted.object)?;
        }
        let warnings = neighbours::check(&cluster.view(), old, &admitted.object);
        admitted.warnings.extend(warnings.map_err(|faults| ApiError::invalid(target, faults))?);
        admitted.warnings.extend(editors::exposure(&cluster.view(), &admitted.object));
        admitted.warnings.extend(cluster.store().warning().map(String::from));
        Ok(admitted)
    })
    .await
}

pub fn existing<'a>(target: &Ref, stored: Option<&'a Object>) -> Result<&'a Object> {
    stored.ok_or_else(|| ApiError::not_found(target))
}

async fn store(
    cluster: &Cluster,
    target: &Ref,
    options: Options<'_>,
    decide: impl Fn(Option<&Object>) -> Result<Admitted>,
) -> Result<Admitted> {
    let mut is_current = false;
    for _ in 0..TRIES {
        let old = cluster.view().object(target);
        let mut decision = decide(old.as_ref());
        if let Ok(admitted) = &mut decision {
            match check_controllers(cluster, old.as_ref(), &admitted.object).await {
                Ok(warnings) => admitted.warnings.extend(warnings),
                Err(refusal) => decision = Err(refusal),
            }
        }
        match decision {
            Ok(mut admitted) if !options.dry_run && old.as_ref() != Some(&admitted.object) => {
                let action = Action::of_write(old.as_ref(), &admitted.object);
                let entry = options.witness.map(|witness| witness.entry(action, &target.into()));

                if let Some(revision) = commit(cluster, &admitted.object, options.half, entry.as_ref(), &decide).await?
                {
                    options.witness.iter().zip(&entry).for_each(|(witness, entry)| witness.note_stored(entry));
                    admitted.object.metadata_mut().resource_version = revision;
                    // The same transaction may have given it a status, which a watch from this revision would not show.
                    let written = Preconditions::from(admitted.object.metadata());
                    let stored = cluster.view().object(target).filter(|it| written == it.metadata().into());
                    admitted.object = stored.unwrap_or(admitted.object);
                    return Ok(admitted);
                }
            }
            answer if is_current => return answer,
            // An answer that writes nothing is not checked by any guard, so decide again on a current view.
            _ => cluster.catch_up().await?,
        }
        is_current = true;
    }
    Err(ApiError::conflict(format_args!("{target} is changing too often; try again")))
}

/// Checks what a write asks of the controllers, and returns warnings about that.
async fn check_controllers(cluster: &Cluster, old: Option<&Object>, new: &Object) -> Result<Vec<String>> {
    check_needs(cluster.store().as_ref(), Need::of_write(old, new)).await?;
    fencing::check_watchdog(cluster, old, new).await
}

/// Any controller may become the leader, so what needs a feature is refused until all of them have it.
pub async fn check_needs(store: &dyn Store, needs: Vec<Need>) -> Result<()> {
    if needs.is_empty() {
        return Ok(());
    }
    let controllers = store.controllers().await?;
    for need in needs {
        if let Err(wait) = need.check_controllers(&controllers) {
            return Err(ApiError::unprocessable(format_args!("{}: {}", wait.reason, wait.message)));
        }
    }
    Ok(())
}

/// Stores `object` and returns its revision, or `None` if another write came first.
async fn commit(
    cluster: &Cluster,
    object: &Object,
    half: Half,
    entry: Option<&Entry>,
    decide: impl Fn(Option<&Object>) -> Result<Admitted>,
) -> Result<Option<Revision>> {
    let mut txn = Txn::default();
    txn.put(object.clone());
    // Each attempt has a key of its own in the trail, since the first may have shared its key with others' entries.
    let note = || entry.map(|entry| entry.as_note(cluster));
    let doubt = match cluster.commit_for_user(txn.clone(), note()).await {
        Ok(Outcome::Committed(revision)) => return Ok(Some(revision)),
        Ok(Outcome::Conflict | Outcome::Deposed) => return Ok(None),
        Err(doubt @ StoreError::Unknown(_)) => doubt,
        Err(error) => return Err(error.into()),
    };
    // The outcome is unknown, so the same transaction is sent again. Its guard lets at most one of the two be stored,
    // so once the second is answered the first cannot take effect late.
    let revision = match cluster.commit_for_user(txn, note()).await {
        Ok(Outcome::Committed(revision)) => Some(revision),
        Ok(Outcome::Conflict) => {
            let stored = cluster.view().object(&object.reference());
            // Another client may have made the same change. That matters only to a write that rests on the version
            // which it read, since just one such write may win. Deciding again shows whether this is one.
            let is_edit = stored.is_some() && object.metadata().resource_version != 0;
            let may_have_lost = is_edit && decide(stored.as_ref()).is_err();
            let revision = stored.as_ref().map_or(cluster.view().revision(), |it| it.metadata().resource_version);
            (rules::shows(stored.as_ref(), object, half) && !may_have_lost).then_some(revision)
        }
        _ => None,
    };
    revision.map(Some).ok_or_else(|| doubt.into())
}
