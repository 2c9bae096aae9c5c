//! What a write to `/status` may change: the summaries that no decision reads.
//!
//! Grants, undos, deletions and liveness depend on the other fields of a status. This file lists the writable fields
//! and not the protected ones, so that a new field is protected by default.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Map, json};

use crate::api::{FieldError, Object};

/// `stored` with the status of `written`, or a fault for each field that a client may not change.
pub fn accept(stored: &Object, written: &Object) -> Result<Object, Vec<FieldError>> {
    let mut allowed = stored.clone();
    copy_summaries(written, &mut allowed);
    let mut asked = stored.clone();
    asked.take_status_of(Some(written));
    if asked == allowed {
        return Ok(allowed);
    }
    let fault = |field| FieldError::new(format_args!("status.{field}"), "only Berth changes it");
    Err(differing_fields(&allowed, &asked).into_iter().map(fault).collect())
}

fn copy_summaries(from: &Object, to: &mut Object) {
    match (from, to) {
        (Object::Job(from), Object::Job(to)) => {
            let status = &mut Arc::make_mut(to).status;
            status.desired = from.status.desired;
            status.running = from.status.running;
            status.ready = from.status.ready;
            status.updated = from.status.updated;
        }
        (Object::Volume(from), Object::Volume(to)) => {
            let status = &mut Arc::make_mut(to).status;
            status.usage = from.status.usage;
            status.nodes = from.status.nodes.clone();
            status.allocations = from.status.allocations.clone();
        }
        _ => {}
    }
}

fn differing_fields(one: &Object, other: &Object) -> BTreeSet<String> {
    let records = [json!(one), json!(other)];
    let [one, other] = records.each_ref().map(|record| &record["status"]);
    let fields = [one, other].into_iter().filter_map(|status| status.as_object()).flat_map(Map::keys);
    fields.filter(|field| one.get(field) != other.get(field)).cloned().collect()
}
