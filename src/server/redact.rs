//! Keeps Secrets' values from every reader, and mount flags from read-only ones.
//!
//! A digest of mount flags is hidden with them, since a guess could be checked against it.

use std::sync::Arc;

use serde_json::Value;

use super::authorise::{Caller, Target, Verb, is_allowed};
use crate::api::{
    Attempts, FieldError, Kind, LAST_APPLIED, Name, Object, REDACTED, SecretSpec, Sensitive, Spec,
    TEMPLATE_DIGEST_ANNOTATION, VolumeSpec, VolumeTemplate, limits,
};

/// What is hidden from a reader.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Redaction {
    SecretValues,
    SecretValuesAndMountFlags,
}

impl Redaction {
    pub fn for_caller(caller: &Caller, target: Target) -> Self {
        if is_allowed(caller, Verb::ReadMountFlags, target) {
            Self::SecretValues
        } else {
            Self::SecretValuesAndMountFlags
        }
    }

    pub fn apply(self, object: &Object) -> Object {
        match self {
            Self::SecretValues => without_secret_values(object),
            Self::SecretValuesAndMountFlags => without_mount_flags(without_secret_values(object)),
        }
    }
}

pub fn without_secret_values(object: &Object) -> Object {
    let mut shown = object.clone();
    if let Object::Secret(secret) = &mut shown {
        Arc::make_mut(secret).spec.data.values_mut().for_each(hide);
        hide_in_last_applied(&mut shown);
    }
    shown
}

fn without_mount_flags(mut shown: Object) -> Object {
    match &mut shown {
        Object::Volume(volume) => {
            let volume = Arc::make_mut(volume);
            volume.spec.mount_flags.iter_mut().for_each(hide);
            volume.metadata.annotations.remove(TEMPLATE_DIGEST_ANNOTATION);
            hide_inputs(&mut volume.status.call);
        }
        Object::Job(job) => hide_flags(&mut Arc::make_mut(job).spec.volume_templates),
        Object::JobVersion(version) => hide_flags(&mut Arc::make_mut(version).spec.volume_templates),
        Object::Attachment(attachment) => {
            let attachment = Arc::make_mut(attachment);
            attachment.spec.mount_flags_digest = Name::default();
            hide_inputs(&mut attachment.status.call);
        }
        Object::Snapshot(snapshot) => hide_inputs(&mut Arc::make_mut(snapshot).status.call),
        _ => return shown,
    }
    hide_in_last_applied(&mut shown);
    shown
}

/// Puts back the values that a writer was shown as `<redacted>`, and keeps a Secret's values out of its annotation.
pub fn restore(new: &mut Object, old: Option<&Object>) -> Result<(), Vec<FieldError>> {
    let unknown =
        |path| FieldError::new(path, format_args!("is {REDACTED}, and there is no value to keep; write it out"));
    let flags = |at: String, spec: &VolumeSpec| {
        spec.mount_flags.iter().any(is_hidden).then(|| unknown(format!("{at}.mountFlags")))
    };
    let mut faults = Vec::new();
    match new {
        Object::Secret(secret) => {
            let stored = old.and_then(SecretSpec::find_in);
            for (key, value) in Arc::make_mut(secret).spec.data.iter_mut().filter(|(_, value)| is_hidden(value)) {
                match stored.and_then(|stored| stored.spec.data.get(key)) {
                    Some(kept) => *value = kept.clone(),
                    None => faults.push(unknown(format!("spec.data.{key}"))),
                }
            }
            hide_in_last_applied(new);
        }
        Object::Volume(volume) => faults.extend(flags("spec".into(), &volume.spec)),
        Object::Job(job) => {
            for (index, template) in job.spec.volume_templates.iter().enumerate() {
                faults.extend(flags(format!("spec.volumeTemplates[{index}].spec"), &template.spec));
            }
        }
        _ => {}
    }
    faults.truncate(limits::FIELD_ERRORS);
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

fn is_hidden(value: &Sensitive) -> bool {
    value.expose() == REDACTED
}

fn hide(value: &mut Sensitive) {
    *value = Sensitive::new(REDACTED);
}

fn hide_inputs(call: &mut Attempts) {
    call.retry.inputs = Name::default();
}

fn hide_flags(templates: &mut [VolumeTemplate]) {
    templates.iter_mut().flat_map(|template| &mut template.spec.mount_flags).for_each(hide);
}

/// Hides the sensitive values in the annotation that holds the last applied manifest. If the annotation cannot be
/// parsed, it cannot be searched for them, so it is dropped.
fn hide_in_last_applied(object: &mut Object) {
    let fields: &[&str] =
        if object.kind() == Kind::Secret { &["data", "stringData"] } else { &["mountFlags", "mountFlagsDigest"] };
    let annotations = &mut object.metadata_mut().annotations;
    let Some(text) = annotations.remove(LAST_APPLIED) else { return };
    let Ok(mut manifest @ Value::Object(_)) = serde_json::from_str(&text) else { return };
    // A manifest that was saved with `get` holds an earlier copy of itself.
    if let Some(Value::Object(inner)) = manifest.pointer_mut("/metadata/annotations") {
        inner.remove(LAST_APPLIED);
        inner.remove(TEMPLATE_DIGEST_ANNOTATION);
    }
    if let Some(Value::Object(status)) = manifest.get_mut("status") {
        status.remove("inputs");
    }
    hide_below(&mut manifest, fields, false);
    annotations.insert(LAST_APPLIED.into(), format!("{manifest}\n"));
}

fn hide_below(value: &mut Value, fields: &[&str], is_sensitive: bool) {
    match value {
        Value::Object(map) => {
            for (key, inner) in map.iter_mut().filter(|(key, _)| is_sensitive || *key != "metadata") {
                hide_below(inner, fields, is_sensitive || fields.contains(&key.as_str()));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| hide_below(item, fields, is_sensitive)),
        Value::Null => {}
        _ if is_sensitive => *value = REDACTED.into(),
        _ => {}
    }
}
