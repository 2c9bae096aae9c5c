//! What `apply` sends. It keeps the last manifest in the same annotation as kubectl does, so that either tool can apply
//! the next one.

use serde_json::{Value, json};

use super::Manifest;
use crate::api::{Kind, LAST_APPLIED, REDACTED};

impl Manifest {
    /// The record with its defaults, and without what is secret.
    pub fn as_read(&self) -> Value {
        let mut record = json!(self.object);
        record.as_object_mut().map(|record| record.remove("status"));
        self.redacted(record)
    }

    fn redacted(&self, mut record: Value) -> Value {
        let spec = &mut record["spec"];
        match self.object.kind() {
            Kind::Secret => spec.get_mut("data").into_iter().for_each(redact),
            Kind::Volume => spec.get_mut("mountFlags").into_iter().for_each(redact),
            _ => {
                let templates = spec.get_mut("volumeTemplates").and_then(Value::as_array_mut).into_iter().flatten();
                templates.filter_map(|template| template.pointer_mut("/spec/mountFlags")).for_each(redact);
            }
        }
        record
    }

    /// The body that creates the record.
    pub fn creation(&self) -> Value {
        let note = self.redacted(self.written.clone());
        let mut record = self.written.clone();
        record["metadata"]["annotations"][LAST_APPLIED] = format!("{note}\n").into();
        record
    }

    /// A merge patch for `live` that sets what is written, removes what the last manifest had and this one lacks, and
    /// leaves what others have set.
    pub fn patch(&self, live: &Value) -> Value {
        let note = live["metadata"]["annotations"][LAST_APPLIED].as_str();
        let last: Value = note.and_then(|note| serde_json::from_str(note).ok()).unwrap_or_default();
        let mut patch = self.creation();
        mark_removed(&last["spec"], &mut patch["spec"]);
        for (field, none) in [
            ("labels", json!({})),
            ("annotations", json!({})),
            ("finalizers", Value::Null),
            ("ownerReferences", Value::Null),
        ] {
            if let (Some(last), Some(metadata)) = (last["metadata"].get(field), patch["metadata"].as_object_mut()) {
                mark_removed(last, metadata.entry(field).or_insert(none));
            }
        }
        patch
    }
}

/// Hides every value and keeps the keys, which are all that a later merge needs.
fn redact(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(redact),
        Value::Array(items) => items.iter_mut().for_each(redact),
        _ => *value = REDACTED.into(),
    }
}

fn mark_removed(last: &Value, patch: &mut Value) {
    if let (Value::Object(last), Value::Object(patch)) = (last, patch) {
        for (key, value) in last {
            mark_removed(value, patch.entry(key).or_insert(Value::Null));
        }
    }
}
