//! From one YAML document to a checked record.

use serde_json::{Value, json};

use super::typing::typed;
use super::{Fault, Manifest, Namespace, Origin};
use crate::api::{self, API_VERSION, FINALIZER, FieldError, Kind, LAST_APPLIED, Object, limits, schema};
use crate::yaml::{Content, Element};

/// The metadata fields that `get -o yaml` prints but only the server may set.
const STORED_METADATA: [&str; 8] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

/// A document is a record, a `List` of them, or a bare list.
pub fn records(mut document: Element) -> Vec<Element> {
    let is_list = document.get("kind").and_then(Element::text).is_some_and(|kind| kind.ends_with("List"));
    if is_list
        && let Content::Map(entries) = &mut document.content
        && let Some(at) = entries.iter().position(|entry| entry.key == "items")
    {
        document = entries.swap_remove(at).value;
    }
    match document.content {
        _ if document.is_null() => Vec::new(),
        // Namespaces are not stored, so there is nothing to apply.
        _ if is_namespace(&document) => Vec::new(),
        Content::List(items) => items.into_iter().flat_map(records).collect(),
        _ => vec![document],
    }
}

fn is_namespace(document: &Element) -> bool {
    let field = |name| document.get(name).and_then(Element::text);
    field("kind") == Some("Namespace") && matches!(field("apiVersion"), Some("v1" | API_VERSION))
}

pub fn read(origin: Origin, namespace: &Namespace) -> Result<Manifest, Vec<Fault>> {
    match check(&origin.element, namespace) {
        Ok((object, written)) => Ok(Manifest { object, written, origin }),
        Err(errors) => {
            let mut faults: Vec<_> = errors
                .iter()
                .take(limits::FIELD_ERRORS)
                .map(|error| origin.fault(&error.path, &error.message))
                .collect();
            faults.sort_by_key(|fault| fault.place);
            Err(faults)
        }
    }
}

fn check(element: &Element, namespace: &Namespace) -> Result<(Object, Value), Vec<FieldError>> {
    let kind = kind_of(element).map_err(|error| vec![error])?;
    let mut errors = Vec::new();
    let mut written = typed(element, schema::of(kind), "", &mut errors);
    errors.retain(|error| !error.path.starts_with("status."));
    errors.extend(tidy(&mut written, kind, namespace).err());
    match api::parse(kind, written.clone()).and_then(|object| api::validate(&object).map(|()| object)) {
        Ok(object) if errors.is_empty() => return Ok((object, written)),
        Ok(_) => {}
        Err(mut more) => {
            more.retain(|other| errors.iter().all(|error| error.path != other.path));
            errors.extend(more);
        }
    }
    Err(errors)
}

fn kind_of(element: &Element) -> Result<Kind, FieldError> {
    if !matches!(element.content, Content::Map(_)) {
        return Err(FieldError::new("", "expected a record: a map with apiVersion, kind, metadata and spec"));
    }
    let field = |name| element.get(name).filter(|value| !value.is_null()).and_then(Element::text);
    let kinds = || schema::WRITTEN.map(|kind| kind.to_string()).join(", ");
    let kind = field("kind").ok_or_else(|| FieldError::new("kind", format_args!("is required; one of {}", kinds())))?;
    match field("apiVersion") {
        Some(API_VERSION) => {}
        None => return Err(FieldError::new("apiVersion", format_args!("is required; write {API_VERSION}"))),
        Some(other) => return Err(FieldError::new("apiVersion", foreign(other, kind))),
    }
    let named = Kind::from_name(kind);
    named.filter(|named| named.to_string() == kind).ok_or_else(|| {
        let meant = named.or_else(|| nearest_kind(kind)).map(|meant| format!("did you mean {meant}?"));
        let hint = meant
            .or(counterpart(kind).map(|ours| format!("write {ours}")))
            .unwrap_or(format!("the kinds are {}", kinds()));
        FieldError::new("kind", format_args!("unknown kind {kind:?}; {hint}"))
    })
}

/// The kind that `word` is most likely a misspelling of.
pub fn nearest_kind(word: &str) -> Option<Kind> {
    let word = format!("{word:.32}").to_lowercase();
    let names = Kind::ALL.iter().flat_map(|kind| [kind.singular(), kind.plural()]);
    let (distance, name) = names.map(|name| (strsim::damerau_levenshtein(&word, name), name)).min()?;
    Kind::from_name(name).filter(|_| distance <= name.len() / 3)
}

fn foreign(api_version: &str, kind: &str) -> String {
    let is_kubernetes = ["v1", "apps/v1", "batch/v1"].contains(&api_version) || api_version.contains(".k8s.io/");
    match counterpart(kind) {
        Some(ours) if is_kubernetes => {
            format!(
                "{api_version} {kind} is a Kubernetes kind, which Berth does not run; under {API_VERSION}, write {ours}, \
                 or convert the file with `berth import`"
            )
        }
        _ => format!("must be {API_VERSION}, not {api_version:?}"),
    }
}

/// What takes the place of a Kubernetes kind.
fn counterpart(kind: &str) -> Option<&'static str> {
    Some(match kind {
        "Job" => "a Job with `type: Batch` and `tasks`",
        "CronJob" => "a Job with `type: Batch` and a `schedule`",
        "Deployment" | "ReplicaSet" | "Pod" => "a Job with `count` and `tasks`",
        "StatefulSet" => "a Job with `volumeTemplates`",
        "DaemonSet" => "a Job with `type: System`",
        "PersistentVolume" | "PersistentVolumeClaim" => "a Volume",
        "VolumeSnapshot" => "a Snapshot",
        "StorageClass" | "CSIDriver" => "a Plugin with `volumeDefaults`",
        "Secret" => "a Secret with plain strings in `spec.data`",
        "ConfigMap" => "the text in a task's `files` or `env`",
        "Service" => "`ports` on a task, which is then found as JOB.NAMESPACE.berth",
        _ => return None,
    })
}

/// Removes what the server or an earlier `apply` added to a saved record, and fills in or checks the namespace.
fn tidy(written: &mut Value, kind: Kind, namespace: &Namespace) -> Result<(), FieldError> {
    let Some(record) = written.as_object_mut() else { return Ok(()) };
    record.remove("status");
    record.entry("spec").or_insert(json!({}));
    let Some(Value::Object(metadata)) = record.get_mut("metadata") else { return Ok(()) };
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.remove(LAST_APPLIED);
    }
    if let Some(Value::Array(finalizers)) = metadata.get_mut("finalizers") {
        finalizers.retain(|finalizer| finalizer != FINALIZER);
    }
    metadata.retain(|field, value| match field.as_str() {
        "annotations" => *value != json!({}),
        "finalizers" => *value != json!([]),
        "namespace" => kind.is_namespaced() && value != "",
        field => !STORED_METADATA.contains(&field),
    });
    if !kind.is_namespaced() {
        return Ok(());
    }
    match metadata.entry("namespace").or_insert(namespace.name.as_str().into()).as_str() {
        Some(own) if namespace.is_required && own != namespace.name => Err(FieldError::new(
            "metadata.namespace",
            format_args!("is {own:?}, but --namespace is {:?}", namespace.name),
        )),
        _ => Ok(()),
    }
}
