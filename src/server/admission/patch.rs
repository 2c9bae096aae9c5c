//! The kinds of patch. Each works on the record as a reader sees it, so none can copy or test a Secret's value.

use json_patch::PatchOperation;
use serde_json::{Value, json};

use super::{Half, apply, existing};
use crate::api::{Object, Ref, limits};
use crate::server::error::{ApiError, Result};
use crate::server::redact;

/// The deepest nesting that a patch may make, which is far deeper than any record.
const DEEPEST: usize = 32;

#[derive(Clone)]
pub enum Patch {
    /// RFC 7386.
    Merge(Value),
    /// RFC 6902.
    Json(Vec<PatchOperation>),
    /// Server-side apply. It makes the record if there is none.
    Apply { manifest: Value, manager: String, force: bool },
}

impl Patch {
    pub(super) fn on_record(&self, target: &Ref, old: Option<&Object>, half: Half) -> Result<Object> {
        let mut document = match (self, old) {
            (Self::Apply { .. }, None) => json!({"metadata": {"name": target.name}}),
            _ => json!(redact::without_secret_values(existing(target, old)?)),
        };
        match self {
            Self::Apply { manifest, manager, force } if half == Half::Spec => {
                apply::apply(&mut document, manifest, manager, *force)?;
            }
            _ => self.on_document(&mut document)?,
        }
        half.read(target, document)
    }

    /// Applies the patch without tracking field managers, so a server-side apply acts as a plain merge.
    pub fn on_document(&self, document: &mut Value) -> Result<()> {
        match self {
            Self::Merge(patch) | Self::Apply { manifest: patch, .. } => json_patch::merge(document, patch),
            Self::Json(operations) => run(document, operations)?,
        }
        Ok(())
    }
}

fn run(document: &mut Value, operations: &[PatchOperation]) -> Result<()> {
    if operations.len() > limits::PATCH_OPERATIONS {
        return Err(ApiError::too_large(format_args!("a patch may have {} operations", limits::PATCH_OPERATIONS)));
    }
    // Each `copy` operation can double the document and each `move` can deepen it, so both size and depth are limited.
    let mut allowance = limits::REQUEST_BYTES;
    for (index, operation) in operations.iter().enumerate() {
        let source = match operation {
            PatchOperation::Copy(copy) => document.pointer(copy.from.as_str()),
            PatchOperation::Move(moved) => document.pointer(moved.from.as_str()),
            _ => None,
        };
        let left = source.map_or(Some(0), |source| weight(source, 0)).and_then(|weight| allowance.checked_sub(weight));
        allowance = left
            .filter(|_| operation.path().count() <= DEEPEST)
            .ok_or_else(|| ApiError::too_large(format_args!("operation {index} makes the record too large or deep")))?;
        json_patch::patch_unsafe(document, std::slice::from_ref(operation)).map_err(|error| {
            ApiError::unprocessable(format_args!(
                "operation {index} failed at {:?}: {}",
                error.path.as_str(),
                error.kind
            ))
        })?;
    }
    Ok(())
}

/// Roughly the bytes that `value` takes, or none if it is too deep.
fn weight(value: &Value, depth: usize) -> Option<usize> {
    let within = match value {
        _ if depth > DEEPEST => return None,
        Value::String(text) => Some(text.len()),
        Value::Array(items) => items.iter().map(|item| weight(item, depth + 1)).sum(),
        Value::Object(map) => map.iter().map(|(key, inner)| Some(key.len() + weight(inner, depth + 1)?)).sum(),
        _ => Some(0),
    };
    Some(size_of::<Value>() + within?)
}
