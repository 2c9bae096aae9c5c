//! The forms in which a record leaves the server. Every one of them is redacted here.

use http::{HeaderName, header};
use serde::Serialize;
use serde_json::{Value, json};

use super::authorise::Target;
use super::columns;
use super::redact::Redaction;
use super::request::Call;
use crate::api::{API_VERSION, Event, EventSpec, Feature, Kind, Object, Timestamp};

pub const JSON: [(HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/json")];
/// Closes what [`Form::open_list`] opens.
pub const LIST_END: &[u8] = b"]}";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Form {
    redaction: Redaction,
    /// Present if the client asked for a table. It says how much of the record each row carries.
    table: Option<RowObject>,
    conditions: ConditionForm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ConditionForm {
    Exact,
    /// Conditions as they are stored, which is the form that a `berth` of release 1 can read.
    StandIns,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RowObject {
    None,
    Metadata,
    Whole,
}

impl Form {
    pub fn of(call: &Call, target: Target) -> Self {
        let table = call.accept.contains("as=Table").then_some(match call.query.include_object.as_str() {
            "None" => RowObject::None,
            "Object" => RowObject::Whole,
            _ => RowObject::Metadata,
        });
        let reads_exact = call.features.has(Feature::ExactConditions);
        let conditions = if reads_exact { ConditionForm::Exact } else { ConditionForm::StandIns };
        Self { redaction: Redaction::for_caller(&call.caller, target), table, conditions }
    }

    /// The record, or a table with one row.
    pub fn one(self, object: &Object, now: Timestamp) -> Vec<u8> {
        let mut out = Vec::with_capacity(1024);
        if self.table.is_some() {
            let metadata = json!({"resourceVersion": object.metadata().resource_version.to_string()});
            self.open_list(object.kind(), &metadata, &mut out);
        }
        self.item(object, now, &mut out);
        if self.table.is_some() {
            out.extend(LIST_END);
        }
        out
    }

    /// Writes a list or table up to where its first item goes.
    pub fn open_list(self, kind: Kind, metadata: &Value, out: &mut Vec<u8>) {
        let opening = match self.table {
            Some(_) => format!(
                r#"{{"apiVersion":"meta.k8s.io/v1","kind":"Table","metadata":{metadata},"columnDefinitions":{},"rows":["#,
                columns::definitions(kind)
            ),
            None => {
                format!(r#"{{"apiVersion":"{}","kind":"{kind}List","metadata":{metadata},"items":["#, api_version(kind))
            }
        };
        out.extend(opening.as_bytes());
    }

    /// Writes an item of a list, or a row of a table.
    pub fn item(self, object: &Object, now: Timestamp, out: &mut Vec<u8>) {
        let object = self.redaction.apply(object);
        let Some(row_object) = self.table else { return whole(&object, self.conditions, out) };
        out.extend(br#"{"cells":"#);
        write(&columns::cells(&object, now), out);
        out.extend(br#","object":"#);
        match row_object {
            RowObject::None => out.extend(b"null"),
            RowObject::Whole => whole(&object, self.conditions, out),
            RowObject::Metadata => {
                out.extend(br#"{"apiVersion":"meta.k8s.io/v1","kind":"PartialObjectMetadata","metadata":"#);
                write(object.metadata(), out);
                out.push(b'}');
            }
        }
        out.push(b'}');
    }
}

pub fn api_version(kind: Kind) -> &'static str {
    if kind == Kind::Event { "v1" } else { API_VERSION }
}

pub fn write(value: &impl Serialize, out: &mut Vec<u8>) {
    // This cannot fail: records have string keys and no fallible field, and a vector accepts any write.
    let _ = serde_json::to_writer(out, value);
}

fn whole(object: &Object, conditions: ConditionForm, out: &mut Vec<u8>) {
    match object {
        Object::Event(event) => write(&core_event(event), out),
        _ if conditions == ConditionForm::Exact && object.has_stand_ins() => write(&object.to_exact_json(), out),
        _ => write(object, out),
    }
}

fn core_event(event: &Event) -> Value {
    let EventSpec { about, about_uid, r#type, reason, message, count, last_seen } = &event.spec;
    let mut involved = json!(about);
    involved["apiVersion"] = json!(API_VERSION);
    involved["uid"] = json!(about_uid);
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": event.metadata,
        "involvedObject": involved,
        "type": r#type,
        "reason": reason,
        "message": message,
        "count": count,
        "firstTimestamp": event.metadata.creation_timestamp,
        "lastTimestamp": last_seen,
        "source": {"component": "berth"},
    })
}
