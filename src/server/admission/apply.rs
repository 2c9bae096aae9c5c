//! Server-side apply: a merge that remembers which fields each manager set, and removes those that it stops setting.
//!
//! A list is one field. Other kinds of write are not tracked, so an apply overrides them without a conflict.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::api::LAST_APPLIED;
use crate::server::error::{ApiError, Result};

/// Holds [`Managers`] as JSON.
pub const APPLIED_FIELDS: &str = "berth.dev/applied-fields";
const MANAGED: [&str; 5] =
    ["/spec", "/metadata/labels", "/metadata/annotations", "/metadata/finalizers", "/metadata/ownerReferences"];

/// A set of fields, each as a JSON pointer.
type Fields = BTreeSet<String>;
type Managers = BTreeMap<String, Fields>;

pub fn apply(live: &mut Value, manifest: &Value, manager: &str, force: bool) -> Result<()> {
    let manifest = &without_applied_fields(manifest);
    let annotation = |name| live["metadata"]["annotations"][name].as_str().unwrap_or_default();
    let mut managers: Managers = serde_json::from_str(annotation(APPLIED_FIELDS)).unwrap_or_default();
    let before = match managers.remove(manager) {
        Some(fields) => fields,
        // kubectl takes over from its own client-side apply.
        None if manager == "kubectl" => fields_of(&serde_json::from_str(annotation(LAST_APPLIED)).unwrap_or_default())?,
        None => Fields::new(),
    };
    let now = fields_of(manifest)?;
    for (other, theirs) in &mut managers {
        let is_contested = |field: &String| now.contains(field) && manifest.pointer(field) != live.pointer(field);
        if let Some(field) = theirs.iter().find(|field| !force && is_contested(field)) {
            let field = field.trim_start_matches('/').replace('/', ".").replace("~1", "/").replace("~0", "~");
            return Err(ApiError::conflict(format_args!("Apply failed: {field} is managed by {other:?}")));
        }
        theirs.retain(|field| !is_contested(field));
    }
    for dropped in before.difference(&now).filter(|field| !managers.values().any(|theirs| theirs.contains(*field))) {
        remove(live, dropped);
    }
    managers.insert(manager.into(), now);
    managers.retain(|_, fields| !fields.is_empty());
    json_patch::merge(live, &json!({"metadata": {"annotations": {APPLIED_FIELDS: json!(managers).to_string()}}}));
    json_patch::merge(live, manifest);
    Ok(())
}

/// Removes what would overwrite the record of managers. A manifest that was saved with `get` carries an old copy of
/// that annotation, and a null `annotations` would remove all annotations.
fn without_applied_fields(manifest: &Value) -> Value {
    let mut manifest = manifest.clone();
    if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
        metadata.retain(|_, value| !value.is_null());
    }
    if let Some(Value::Object(annotations)) = manifest.pointer_mut("/metadata/annotations") {
        annotations.remove(APPLIED_FIELDS);
    }
    manifest
}

fn fields_of(manifest: &Value) -> Result<Fields> {
    let mut fields = Fields::new();
    let mut allowance = crate::api::limits::RECORD_BYTES;
    let mut pending: Vec<_> = MANAGED.iter().filter_map(|at| Some((at.to_string(), manifest.pointer(at)?))).collect();
    while let Some((at, value)) = pending.pop() {
        match value {
            Value::Null => {}
            // A topology is stored as a list even if it is written as a map, so it counts as one field.
            Value::Object(map) if at != "/spec/topology" => {
                for (key, inner) in map {
                    let left = allowance.checked_sub(at.len() + key.len());
                    allowance = left.ok_or_else(|| ApiError::too_large("the manifest has too many fields"))?;
                    pending.push((format!("{at}/{}", key.replace('~', "~0").replace('/', "~1")), inner));
                }
            }
            _ => drop(fields.insert(at)),
        }
    }
    Ok(fields)
}

/// Removes the field at `pointer`, and any maps that this leaves empty.
fn remove(document: &mut Value, pointer: &str) {
    let Some((parent, key)) = pointer.rsplit_once('/') else { return };
    let Some(Value::Object(map)) = document.pointer_mut(parent) else { return };
    map.remove(&key.replace("~1", "/").replace("~0", "~"));
    if map.is_empty() {
        remove(document, parent);
    }
}
