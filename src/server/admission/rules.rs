//! The rules for a write that depend only on the record itself.

use std::sync::Arc;

use super::apply::APPLIED_FIELDS;
use super::{Admitted, Half, Preconditions};
use crate::api::{
    AttachmentSpec, DEFAULT_NAMESPACE, FINALIZER, FieldError, Kind, Metadata, Name, Object, Ref, Timestamp, Uid,
    limits, validate, validate_update,
};
use crate::server::error::{ApiError, Result};
use crate::server::{redact, status};

fn is_made_by_berth(kind: Kind) -> bool {
    matches!(kind, Kind::Allocation | Kind::Attachment | Kind::JobVersion | Kind::Event | Kind::Epoch)
}

fn plainly(object: Object) -> Admitted {
    Admitted { object, created: false, warnings: Vec::new() }
}

pub fn default_namespace(object: &mut Object) {
    if object.kind().is_namespaced() && object.metadata().namespace.is_empty() {
        object.metadata_mut().namespace = Name::new_static(DEFAULT_NAMESPACE);
    }
}

/// Makes sure that `object` is the record that the request names.
pub fn place(object: &mut Object, target: &Ref) -> Result<()> {
    if object.metadata().namespace.is_empty() {
        object.metadata_mut().namespace = target.namespace.clone();
    }
    if object.reference() != *target {
        let written = object.metadata().key();
        let named = target.key();
        return Err(ApiError::bad_request(format_args!("the body is about {written}, but the path names {named}")));
    }
    Ok(())
}

pub fn created(mut new: Object, uid: Uid, now: Timestamp) -> Result<Admitted> {
    let target = new.reference();
    if is_made_by_berth(target.kind) {
        return Err(ApiError::forbidden(format_args!("only Berth makes {}", target.kind.plural())));
    }
    new.take_status_of(None);
    new.stamp(uid, now);
    redact::restore(&mut new, None)
        .and_then(|()| validate(&new))
        .map_err(|faults| ApiError::invalid(&target, faults))?;
    Ok(Admitted { created: true, ..plainly(new) })
}

pub fn updated(old: &Object, mut new: Object) -> Result<Admitted> {
    let invalid = |faults| ApiError::invalid(&old.reference(), faults);
    require(old, new.metadata().into())?;
    redact::restore(&mut new, Some(old)).map_err(invalid)?;
    new.take_status_of(Some(old));
    if let Object::Plugin(plugin) = &mut new {
        Arc::make_mut(plugin).status.implicit = false;
    }
    let mut warnings = Vec::new();
    let stored = old.metadata();
    let spec_changed = !new.has_spec_of(old);
    let metadata = new.metadata_mut();
    if stored.is_deleting() && has_cleanup(stored) && !has_cleanup(metadata) {
        warnings
            .push(format!("only Berth removes {FINALIZER}; `berth why {}` says what it waits for", old.reference()));
    }
    keep_berths_metadata(metadata, stored);
    metadata.generation += u64::from(spec_changed);
    check_change(old, &new).map_err(invalid)?;
    warnings.extend(match (old, &mut new) {
        (Object::Volume(old), Object::Volume(new)) => Arc::make_mut(new).follow_edit(&old.spec),
        (Object::Snapshot(old), Object::Snapshot(new)) => Arc::make_mut(new).follow_edit(&old.spec),
        _ => None,
    });
    Ok(Admitted { warnings, ..plainly(new) })
}

/// Lets `berth describe` tell which tasks started with an earlier value.
pub fn note_secret_change(old: Option<&Object>, new: &mut Object, now: Timestamp) {
    if let (Some(Object::Secret(old)), Object::Secret(new)) = (old, new)
        && old.spec != new.spec
    {
        Arc::make_mut(new).status.changed_at = Some(now);
    }
}

pub fn with_status(old: &Object, new: &Object) -> Result<Admitted> {
    require(old, new.metadata().into())?;
    let object = status::accept(old, new).map_err(|faults| ApiError::invalid(&old.reference(), faults))?;
    if serde_json::to_vec(&object).map_or(0, |json| json.len()) > 2 * limits::RECORD_BYTES {
        return Err(ApiError::invalid_field(&old.reference(), "status", "is too large"));
    }
    Ok(plainly(object))
}

pub fn deleted(old: &Object, expected: Preconditions, now: Timestamp) -> Result<Admitted> {
    require(old, expected)?;
    let target = old.reference();
    match target.kind {
        Kind::Attachment => Err(ApiError::forbidden(format_args!(
            "{target} goes once its volume is detached; if that can never succeed, see `berth abandon --help`"
        ))),
        Kind::Epoch => Err(ApiError::forbidden("only a restore changes the epoch")),
        _ => {
            let mut object = old.clone();
            object.metadata_mut().deletion_timestamp.get_or_insert(now);
            Ok(plainly(object))
        }
    }
}

/// Whether `stored` shows the effect of writing `written`. This settles a write whose outcome is unknown.
pub fn shows(stored: Option<&Object>, written: &Object, half: Half) -> bool {
    let wanted = written.metadata();
    let Some(stored) = stored.filter(|stored| stored.metadata().uid == wanted.uid) else { return wanted.is_deleting() };
    if half == Half::Status {
        let mut with_ours = stored.clone();
        with_ours.take_status_of(Some(written));
        return with_ours == *stored;
    }
    // A person's fence differs from Berth's own only in the status.
    if matches!((stored, written), (Object::Node(stored), Object::Node(written)) if written.is_fenced_by_person() && stored.is_fenced_by_policy())
    {
        return false;
    }
    let found = stored.metadata();
    // Version 0 means that the write was a creation. Only that write can have stored this uid, so it succeeded.
    wanted.resource_version == 0
        || stored.has_spec_of(written)
            && (found.is_deleting() || !wanted.is_deleting())
            && (&found.labels, &found.annotations) == (&wanted.labels, &wanted.annotations)
            && (&found.finalizers, &found.owner_references) == (&wanted.finalizers, &wanted.owner_references)
}

fn require(stored: &Object, expected: Preconditions) -> Result<()> {
    let target = stored.reference();
    let found = stored.metadata();
    if ![Uid::default(), found.uid].contains(&expected.uid) {
        return Err(ApiError::conflict(format_args!("{target} was deleted and made again; its uid is {}", found.uid)));
    }
    if ![0, found.resource_version].contains(&expected.resource_version) {
        return Err(ApiError::conflict(format_args!(
            "{target} has changed since version {}; read it again, or leave out metadata.resourceVersion",
            expected.resource_version
        )));
    }
    Ok(())
}

fn has_cleanup(metadata: &Metadata) -> bool {
    metadata.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
}

fn keep_berths_metadata(new: &mut Metadata, stored: &Metadata) {
    new.uid = stored.uid;
    new.resource_version = stored.resource_version;
    new.generation = stored.generation;
    new.creation_timestamp = stored.creation_timestamp;
    new.deletion_timestamp = stored.deletion_timestamp;
    new.finalizers.retain(|finalizer| finalizer != FINALIZER);
    if let Some(position) = stored.finalizers.iter().position(|finalizer| finalizer == FINALIZER) {
        let position = position.min(new.finalizers.len());
        new.finalizers.insert(position, Name::new_static(FINALIZER));
    }
    if let Some(fields) = stored.annotations.get(APPLIED_FIELDS) {
        new.annotations.entry(APPLIED_FIELDS.into()).or_insert_with(|| fields.clone());
    }
}

fn check_change(old: &Object, new: &Object) -> Result<(), Vec<FieldError>> {
    let mut faults = validate(new).err().unwrap_or_default();
    // A fault that the stored record already has, from other rules, must not block an unrelated change such as a drain.
    // Such faults are not excused if the list is full, because it may then have left new ones out.
    if (1..limits::FIELD_ERRORS).contains(&faults.len()) {
        let inherited = validate(old).err().unwrap_or_default();
        faults.retain(|fault| fault.path.is_empty() || !inherited.contains(fault));
    }
    faults.extend(validate_update(old, new).err().unwrap_or_default());
    let before = old.metadata();
    let after = new.metadata();
    if before.is_deleting() && after.finalizers.iter().any(|finalizer| !before.finalizers.contains(finalizer)) {
        faults.push(FieldError::new("metadata.finalizers", "none can be added while the record is being deleted"));
    }
    if is_made_by_berth(old.kind()) {
        if !new.has_spec_of(old) && !only_abandons(old, new) {
            faults.push(FieldError::new("spec", format_args!("only Berth changes {}", old.kind().plural())));
        }
        if before.owner_references != after.owner_references {
            faults.push(FieldError::new("metadata.ownerReferences", "only Berth changes them"));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

fn only_abandons(old: &Object, new: &Object) -> bool {
    let (Object::Attachment(old), Object::Attachment(new)) = (old, new) else { return false };
    new.spec == AttachmentSpec { abandoned: true, ..old.spec.clone() }
}
