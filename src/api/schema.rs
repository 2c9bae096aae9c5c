//! Schemas derived from the types: one that parsing follows, one for editors, and one for OpenAPI.

use std::sync::OnceLock;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::{
    API_VERSION, AllocationSpec, AttachmentSpec, BackupSpec, EpochSpec, EventSpec, FencePolicySpec, GROUP, JobSpec,
    JobVersionSpec, Kind, Metadata, NodeSpec, PluginSpec, PullPolicy, RepositorySpec, SecretSpec, SnapshotSpec, Spec,
    TokenSpec, TransferSpec, VolumeSpec,
};

/// The kinds that people write manifests for.
pub const WRITTEN: [Kind; 10] = [
    Kind::Job,
    Kind::Plugin,
    Kind::Volume,
    Kind::Snapshot,
    Kind::Transfer,
    Kind::Backup,
    Kind::Repository,
    Kind::Secret,
    Kind::Node,
    Kind::FencePolicy,
];

/// A whole record of `kind`. Everything is inline, and each node has at most one `type`, as kubectl needs.
pub fn of(kind: Kind) -> &'static Value {
    static SCHEMAS: [OnceLock<Value>; Kind::ALL.len()] = [const { OnceLock::new() }; Kind::ALL.len()];
    SCHEMAS[kind as usize].get_or_init(|| match kind {
        Kind::Job => record::<JobSpec>(),
        Kind::JobVersion => record::<JobVersionSpec>(),
        Kind::Allocation => record::<AllocationSpec>(),
        Kind::Plugin => record::<PluginSpec>(),
        Kind::Volume => record::<VolumeSpec>(),
        Kind::Attachment => record::<AttachmentSpec>(),
        Kind::Snapshot => record::<SnapshotSpec>(),
        Kind::Secret => record::<SecretSpec>(),
        Kind::Node => record::<NodeSpec>(),
        Kind::Event => record::<EventSpec>(),
        Kind::Token => record::<TokenSpec>(),
        Kind::Epoch => record::<EpochSpec>(),
        Kind::Transfer => record::<TransferSpec>(),
        Kind::Backup => record::<BackupSpec>(),
        Kind::Repository => record::<RepositorySpec>(),
        Kind::FencePolicy => record::<FencePolicySpec>(),
    })
}

/// [`of`], marked so that kubectl finds it.
pub fn for_openapi(kind: Kind) -> Value {
    let mut schema = of(kind).clone();
    schema["x-kubernetes-group-version-kind"] = json!([{"group": GROUP, "version": "v1", "kind": kind}]);
    schema
}

/// One JSON Schema for a manifest of any kind, which accepts the spellings that `berth apply` does.
pub fn for_editors() -> Value {
    let branches = WRITTEN.map(|kind| {
        let mut schema = of(kind).clone();
        schema["properties"]["status"] = json!({"description": "Written by Berth, and ignored in a manifest."});
        visit(&mut schema, &mut accept_other_spellings);
        json!({"if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]}, "then": schema})
    });
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Berth manifest",
        "type": "object",
        "required": ["apiVersion", "kind", "metadata"],
        "properties": {"apiVersion": {"const": API_VERSION}, "kind": {"enum": WRITTEN}},
        "allOf": branches,
    })
}

fn record<S: Spec<Status: JsonSchema> + JsonSchema>() -> Value {
    let spec = inline::<S>();
    let mut status = inline::<S::Status>();
    status["description"] = "What is true of the record. Only Berth writes it.".into();
    let mut metadata = inline::<Metadata>();
    metadata["description"] = "The record's name, labels and history.".into();
    metadata["required"] = json!(["name"]);
    json!({
        "type": "object",
        "description": spec["description"],
        "additionalProperties": false,
        "required": ["metadata"],
        "properties": {
            "apiVersion": {"type": "string", "description": format!("Always {API_VERSION}.")},
            "kind": {"type": "string", "description": format!("Always {}.", S::KIND)},
            "metadata": metadata,
            "spec": spec,
            "status": status,
        },
    })
}

fn inline<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().subschema_for::<T>().to_value();
    visit(&mut schema, &mut simplify);
    schema
}

/// Calls `change` on a schema and on each schema within it.
fn visit(schema: &mut Value, change: &mut impl FnMut(&mut Map<String, Value>)) {
    let Value::Object(node) = schema else { return };
    for (keyword, inner) in node.iter_mut() {
        match (keyword.as_str(), inner) {
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(|field| visit(field, change)),
            ("anyOf" | "oneOf", Value::Array(choices)) => choices.iter_mut().for_each(|choice| visit(choice, change)),
            ("items" | "additionalProperties", inner) => visit(inner, change),
            _ => {}
        }
    }
    change(node);
}

/// Drops null as a choice, since it reads as absent, and folds the choices that remain into the node.
fn simplify(node: &mut Map<String, Value>) {
    for keyword in ["anyOf", "oneOf"] {
        let Some(Value::Array(choices)) = node.remove(keyword) else { continue };
        let mut spellings = Vec::new();
        for choice in choices.into_iter().filter(|choice| choice["type"] != "null") {
            let Value::Object(mut choice) = choice else { continue };
            spellings.extend(choice.remove("const"));
            spellings.extend(choice.remove("enum").iter().filter_map(Value::as_array).flatten().cloned());
            for (keyword, value) in choice {
                node.entry(keyword).or_insert(value);
            }
        }
        if !spellings.is_empty() {
            node.insert("enum".into(), spellings.into());
        }
    }
    if let Some(only) = node.get("type").and_then(Value::as_array).and_then(|all| all.iter().find(|t| *t != "null")) {
        node.insert("type".into(), only.clone());
    }
    if let Some(Value::Array(spellings)) = node.get_mut("enum") {
        spellings.retain(|spelling| !spelling.is_null());
        // schemars leaves out serde's aliases.
        if spellings.contains(&json!(PullPolicy::IfAbsent)) && !spellings.contains(&json!("IfNotPresent")) {
            spellings.push("IfNotPresent".into());
        }
    }
    if node.get("default").is_some_and(Value::is_null) {
        node.remove("default");
    }
}

fn accept_other_spellings(node: &mut Map<String, Value>) {
    node.remove("format");
    if node.get("type").is_some_and(|r#type| r#type == "string") && !node.contains_key("enum") {
        node.insert("type".into(), json!(["string", "number", "boolean"]));
    }
    if let Some(topology) = node.get_mut("properties").and_then(|fields| fields.get_mut("topology")) {
        topology["type"] = json!(["array", "object"]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_has_one_type_and_no_choice_or_reference() {
        for kind in Kind::ALL {
            visit(&mut of(*kind).clone(), &mut |node| {
                assert!(node.get("type").is_some_and(Value::is_string), "{kind}: {node:?}");
                assert!(!["$ref", "anyOf", "oneOf", "allOf"].iter().any(|key| node.contains_key(*key)), "{node:?}");
            });
        }
    }

    #[test]
    fn editors_accept_an_unquoted_number_where_text_is_expected() {
        let schema = for_editors();
        let task = &schema["allOf"][0]["then"]["properties"]["spec"]["properties"]["tasks"]["items"]["properties"];
        assert_eq!(task["args"]["items"]["type"], json!(["string", "number", "boolean"]));
        assert_eq!(task["network"]["enum"], json!(["Bridge", "Host"]));
    }
}
