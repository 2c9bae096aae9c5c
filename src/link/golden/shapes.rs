//! Fails when a stored or sent type changes in a way that release 1 cannot read.

use std::collections::BTreeSet;

use serde::de::value::Error;
use serde::de::{DeserializeOwned, Error as _, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::{Value, json};

use super::messages::golden;
use crate::api::{
    CallError, Code, ConditionType, Down, Feature, Kind, Reason, Reply, Request, TunnelPurpose, Up, schema,
};

/// The changes that release 1 cannot read, worded as the failing test words them. Each is paired with the feature that
/// keeps it from being sent to a peer of release 1.
const HELD_BACK: &[(&str, Feature)] = &[
    ("Down gains StandDown", Feature::StandDown),
    ("Request gains FreeSpace", Feature::FreeSpace),
    ("Reply gains FreeSpace", Feature::FreeSpace),
    // No record stores this method, as the call changes nothing.
    ("Volume.status.method gains GetCapacity", Feature::FreeSpace),
    ("Attachment.status.method gains GetCapacity", Feature::FreeSpace),
    ("Snapshot.status.method gains GetCapacity", Feature::FreeSpace),
    ("Volume.spec gains nodeSecret", Feature::NodeSecret),
    ("Volume.status.defaults gains nodeSecret", Feature::NodeSecret),
    ("Job.spec.volumeTemplates[].spec gains nodeSecret", Feature::NodeSecret),
    ("JobVersion.spec.volumeTemplates[].spec gains nodeSecret", Feature::NodeSecret),
    ("Plugin.spec.volumeDefaults gains nodeSecret", Feature::NodeSecret),
    ("Plugin.spec gains snapshotDefaults", Feature::SnapshotDefaults),
    ("Plugin.spec.timeouts gains create", Feature::CreateTimeout),
    ("Request gains Modify", Feature::MutableParameters),
    ("Volume.spec gains mutableParameters", Feature::MutableParameters),
    ("Job.spec.volumeTemplates[].spec gains mutableParameters", Feature::MutableParameters),
    ("JobVersion.spec.volumeTemplates[].spec gains mutableParameters", Feature::MutableParameters),
    ("Volume.status.method gains ControllerModifyVolume", Feature::MutableParameters),
    ("Attachment.status.method gains ControllerModifyVolume", Feature::MutableParameters),
    ("Snapshot.status.method gains ControllerModifyVolume", Feature::MutableParameters),
    ("Kind gains Backup", Feature::Workers),
    ("Kind gains Repository", Feature::Workers),
    ("Kind gains Transfer", Feature::Workers),
    ("Allocation.spec gains work", Feature::Workers),
    ("Volume.spec gains backups", Feature::Workers),
    ("Volume.spec.source gains backup", Feature::Workers),
    ("Job.spec.volumeTemplates[].spec gains backups", Feature::Workers),
    ("Job.spec.volumeTemplates[].spec.source gains backup", Feature::Workers),
    ("JobVersion.spec.volumeTemplates[].spec gains backups", Feature::Workers),
    ("JobVersion.spec.volumeTemplates[].spec.source gains backup", Feature::Workers),
    ("Job.spec.tasks[] gains quiesce", Feature::Quiesce),
    ("JobVersion.spec.tasks[] gains quiesce", Feature::Quiesce),
    ("Allocation.spec.tasks[] gains quiesce", Feature::Quiesce),
    ("Kind gains FencePolicy", Feature::Fencing),
    ("Up gains Renew", Feature::Fencing),
    ("Up gains Clock", Feature::Fencing),
    ("Up gains Switched", Feature::Fencing),
    ("Down gains Renewed", Feature::Fencing),
    ("Down gains ReadClock", Feature::Fencing),
    ("Down gains Switch", Feature::Fencing),
    ("Job.spec gains startOffline", Feature::StartOffline),
    ("Token.spec.role gains Controller", Feature::ControllerTokens),
    ("Token.spec.role gains Editor", Feature::ScopedTokens),
    ("Token.spec gains namespace", Feature::ScopedTokens),
    ("Token.spec gains expires", Feature::ScopedTokens),
    ("Job.spec gains deadline", Feature::RunDeadline),
    ("TunnelPurpose gains Connect", Feature::Inspection),
    ("TunnelPurpose gains Measure", Feature::Inspection),
    ("TunnelPurpose gains LastLogs", Feature::Inspection),
    // These are in Jobs, JobVersions and Allocations alike.
    (".spec.tasks[] gains envFrom", Feature::TaskOptions),
    (".spec.tasks[] gains workingDir", Feature::TaskOptions),
    (".spec.tasks[] gains ulimits", Feature::TaskOptions),
    (".spec.tasks[] gains preStop", Feature::TaskOptions),
    (".spec.tasks[] gains dropCapabilities", Feature::TaskOptions),
    (".spec.tasks[] gains readOnlyRoot", Feature::TaskOptions),
    (".spec.tasks[] gains sysctls", Feature::TaskOptions),
    (".ports[] gains hostIP", Feature::TaskOptions),
    // A number is still written as one, and a port that was left out is written as 0.
    (".ports[].hostPort changes its type", Feature::TaskOptions),
    (".ports[] requires loses port", Feature::TaskOptions),
];

#[track_caller]
fn assert_all_held_back(mut changes: Vec<String>) {
    changes.retain(|change| {
        !HELD_BACK.iter().any(|(held, _)| held == change || held.starts_with('.') && change.ends_with(held))
    });
    assert!(changes.is_empty(), "release 1 cannot read these; see docs/upgrades.md: {changes:#?}");
}

/// Asks a type for the names of its variants.
struct VariantProbe<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for VariantProbe<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("not an enum"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Error> {
        *self.0 = variants;
        Err(Error::custom("only the names were wanted"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

fn variants<Enum: DeserializeOwned>() -> BTreeSet<String> {
    let mut names: &[&str] = &[];
    assert!(Enum::deserialize(VariantProbe(&mut names)).is_err());
    names.iter().map(ToString::to_string).collect()
}

/// The enums whose variants are the link's messages.
fn message_enums() -> Vec<(&'static str, BTreeSet<String>)> {
    vec![
        ("Up", variants::<Up>()),
        ("Down", variants::<Down>()),
        ("TunnelPurpose", variants::<TunnelPurpose>()),
        ("Request", variants::<Request>()),
        ("Reply", variants::<Reply>()),
        ("CallError", variants::<CallError>()),
    ]
}

fn differences(what: &str, old: &BTreeSet<String>, new: &BTreeSet<String>) -> Vec<String> {
    let added = new.difference(old).map(|name| format!("{what} gains {name}"));
    let removed = old.difference(new).map(|name| format!("{what} loses {name}"));
    added.chain(removed).collect()
}

#[test]
fn no_variant_is_sent_that_release_1_does_not_know() {
    let mut listed_types = variants::<ConditionType>();
    listed_types.retain(|name| ConditionType::deserialize(json!(name)).unwrap().is_of_release_1());
    let mut enums = message_enums();
    enums.push(("Code", variants::<Code>()));
    enums.push(("ConditionType", listed_types));
    enums.push(("Reason", Reason::ALL.iter().map(|reason| reason.stand_in().to_string()).collect()));

    let frozen = golden("release-1", "variants.txt");
    let mut changes = Vec::new();
    for (name, now) in enums {
        let line = frozen.lines().find_map(|line| line.strip_prefix(&format!("{name}: "))).unwrap();
        changes.extend(differences(name, &line.split(' ').map(String::from).collect(), &now));
    }
    assert_all_held_back(changes);
}

#[test]
fn every_message_has_a_golden_line() {
    let lines = golden("current", "up.jsonl") + &golden("current", "down.jsonl");
    for (name, variants) in message_enums() {
        for variant in variants {
            assert!(lines.contains(&format!("\"{variant}\"")), "add a {name}::{variant} to golden/current");
        }
    }
}

fn names(list: &Value) -> BTreeSet<String> {
    match list {
        Value::Array(items) => items.iter().filter_map(Value::as_str).map(String::from).collect(),
        Value::Object(fields) => fields.keys().cloned().collect(),
        _ => BTreeSet::new(),
    }
}

/// Collects what keeps a reader of one schema from reading what was written by the other.
fn compare(at: &str, old: &Value, new: &Value, changes: &mut Vec<String>) {
    if old["type"] != new["type"] || old["format"] != new["format"] {
        changes.push(format!("{at} changes its type"));
        return;
    }
    // Condition types added since release 1 are not stored in the list. The test of the variants checks that.
    // A reference names a later kind only once a record of that kind has been stored, which `Kind` stands for.
    if !at.ends_with(".conditions[].type") && !at.ends_with(".kind") {
        changes.extend(differences(at, &names(&old["enum"]), &names(&new["enum"])));
    }
    changes.extend(differences(&format!("what {at} requires"), &names(&old["required"]), &names(&new["required"])));

    let old_fields = names(&old["properties"]);
    let mut new_fields = names(&new["properties"]);
    if old["additionalProperties"] != false {
        new_fields.retain(|field| old_fields.contains(field));
    }
    changes.extend(differences(at, &old_fields, &new_fields));
    for field in old_fields.intersection(&new_fields) {
        compare(&format!("{at}.{field}"), &old["properties"][field], &new["properties"][field], changes);
    }
    for inner in ["items", "additionalProperties"] {
        if old[inner].is_object() {
            compare(&format!("{at}[]"), &old[inner], &new[inner], changes);
        }
    }
}

fn schemas_of_release_1() -> Value {
    serde_json::from_str(&golden("release-1", "records.json")).unwrap()
}

#[test]
fn no_record_changes_in_a_way_that_release_1_cannot_read() {
    let frozen = schemas_of_release_1();
    let mut changes = differences("Kind", &names(&frozen), &variants::<Kind>());
    for kind in Kind::ALL {
        if let Some(old) = frozen.get(kind.to_string()) {
            compare(&kind.to_string(), old, schema::of(*kind), &mut changes);
        }
    }
    assert_all_held_back(changes);
}

#[test]
fn a_new_spec_field_or_phase_is_noticed_and_a_new_status_field_is_not() {
    let old = &schemas_of_release_1()["Attachment"];
    let mut new = old.clone();
    new["properties"]["spec"]["properties"]["speed"] = json!({"type": "string"});
    let status = &mut new["properties"]["status"]["properties"];
    status["speed"] = json!({"type": "string"});
    status["phase"]["enum"].as_array_mut().unwrap().push(json!("Moving"));
    status["unmounted"]["type"] = json!("string");
    let mut changes = Vec::new();
    compare("Attachment", old, &new, &mut changes);
    let expected = [
        "Attachment.spec gains speed",
        "Attachment.status.phase gains Moving",
        "Attachment.status.unmounted changes its type",
    ];
    assert_eq!(changes, expected);
}
