//! From JSON to a typed record. The schema is walked first, since serde stops at one fault and its messages are written
//! for programmers.

use serde_json::{Map, Value, json};

use super::{Faults, FieldError, Verdict, nearest};
use crate::api::{API_VERSION, Cpu, Kind, Object, Size, Span, Timestamp, Uid, limits, schema};

/// Metadata that Kubernetes' tools add, and that means nothing here.
const IGNORED_METADATA: [&str; 3] = ["managedFields", "selfLink", "deletionGracePeriodSeconds"];
/// What other orchestrators call a field.
const FOREIGN_NAMES: [(&str, &str); 12] = [
    ("replicas", "count"),
    ("containers", "tasks"),
    ("volumeClaimTemplates", "volumeTemplates"),
    ("volumeMounts", "mounts"),
    ("mountPath", "path"),
    ("containerPort", "port"),
    ("readinessProbe", "readiness"),
    ("livenessProbe", "liveness"),
    ("imagePullPolicy", "pullPolicy"),
    ("size", "capacity"),
    ("storageClassName", "plugin"),
    ("stringData", "data"),
];

/// Reads a record as a user wrote it. It checks fields and types; [`validate`] checks the rules.
/// A null reads as absent, and `status` is ignored.
pub fn parse(kind: Kind, mut value: Value) -> Result<Object, Vec<FieldError>> {
    if let Some(record) = value.as_object_mut() {
        record.remove("status");
    }
    parse_with_status(kind, value)
}

pub fn parse_with_status(kind: Kind, mut value: Value) -> Result<Object, Vec<FieldError>> {
    let mut walk = Walk { faults: Faults::default(), is_secret: kind == Kind::Secret };
    if let Some(record) = value.as_object_mut() {
        // If the record is meant for another system, its other faults are not worth reporting.
        check_type(kind, record).map_err(|error| vec![error])?;
        tidy(kind, record);
    }
    walk.value("", &mut value, schema::of(kind));
    walk.faults.finish()?;
    let mut track = serde_path_to_error::Track::new();
    let read = Object::deserialize_as(kind, serde_path_to_error::Deserializer::new(value, &mut track));
    read.map_err(|error| vec![FieldError::new(track.path(), error)])
}

fn check_type(kind: Kind, record: &Map<String, Value>) -> Result<(), FieldError> {
    for (field, expected) in [("apiVersion", API_VERSION.to_owned()), ("kind", kind.to_string())] {
        if let Some(found) = record.get(field).and_then(Value::as_str).filter(|found| *found != expected) {
            return Err(FieldError::new(field, format_args!("must be {expected}, not {found:?}")));
        }
    }
    Ok(())
}

fn tidy(kind: Kind, record: &mut Map<String, Value>) {
    if record.get("spec").is_none_or(Value::is_null) {
        record.insert("spec".into(), json!({}));
    }
    if let Some(Value::Object(metadata)) = record.get_mut("metadata") {
        metadata.retain(|field, value| match field.as_str() {
            "namespace" => kind.is_namespaced(),
            "uid" => value != "",
            field => !IGNORED_METADATA.contains(&field),
        });
    }
}

struct Walk {
    faults: Faults,
    /// The record is a Secret. A sensitive value may have been put in any field by mistake, so no value is quoted.
    is_secret: bool,
}

impl Walk {
    fn value(&mut self, at: &str, value: &mut Value, schema: &Value) {
        let verdict = match (schema["type"].as_str().unwrap_or_default(), &mut *value) {
            ("object", Value::Object(fields)) => return self.fields(at, fields, schema),
            ("array", Value::Array(items)) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.value(&format!("{at}[{index}]"), item, &schema["items"]);
                }
                return;
            }
            // A single topology may be written without a list around it.
            ("array", Value::Object(_)) if at.ends_with(".topology") => return self.value(at, value, &schema["items"]),
            ("string", Value::String(text)) => spelling(text, schema),
            ("string", Value::Number(number)) if schema.get("format").is_some() => {
                spelling(&number.to_string(), schema)
            }
            ("integer", Value::Number(number)) => integer(number, schema),
            ("boolean", Value::Bool(_)) => Ok(()),
            (expected, found) => Err(self.mismatch(at, expected, found, schema)),
        };
        self.faults.check(at, verdict);
    }

    fn fields(&mut self, at: &str, fields: &mut Map<String, Value>, schema: &Value) {
        let path = |field: &str| if at.is_empty() { field.to_owned() } else { format!("{at}.{field}") };
        let mut misspelt = Vec::new();
        fields.retain(|_, value| !value.is_null());
        for (field, value) in fields.iter_mut() {
            match schema["properties"].get(field).unwrap_or(&schema["additionalProperties"]) {
                Value::Bool(false) if self.faults.0.len() < limits::FIELD_ERRORS => {
                    let meant = meant_field(field, schema);
                    self.faults.add(path(field), unknown_field(meant.as_deref(), schema));
                    misspelt.extend(meant);
                }
                inner @ Value::Object(_) => self.value(&path(field), value, inner),
                _ => {}
            }
        }
        for field in texts(&schema["required"]) {
            if !fields.contains_key(field) && !misspelt.iter().any(|meant| meant == field) {
                self.faults.add(path(field), "is required");
            }
        }
    }

    fn mismatch(&self, at: &str, expected: &str, found: &Value, schema: &Value) -> String {
        let is_sensitive = self.is_secret || at.contains(".mountFlags");
        let wanted = match expected {
            "object" => "a map".into(),
            "array" => "a list".into(),
            "integer" => "a whole number".into(),
            "boolean" => "true or false".into(),
            _ if schema.get("enum").is_some() => choices(schema),
            _ => "a string".to_owned(),
        };
        match found {
            Value::Null => format!("expected {wanted}, found nothing"),
            Value::Array(_) => format!("expected {wanted}, found a list"),
            Value::Object(_) => format!("expected {wanted}, found a map"),
            Value::Number(_) | Value::Bool(_) if wanted == "a string" => "expected a string; put it in quotes".into(),
            Value::String(text) if is_sensitive || text.len() > 40 => format!("expected {wanted}, found a string"),
            _ if is_sensitive => format!("expected {wanted}"),
            _ => format!("expected {wanted}, found {found}"),
        }
    }
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn field_names(schema: &Value) -> impl Iterator<Item = &str> {
    schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str)
}

fn meant_field(written: &str, schema: &Value) -> Option<String> {
    let known = FOREIGN_NAMES.iter().find(|(foreign, _)| *foreign == written).map_or(written, |(_, ours)| ours);
    let one_level_down = || {
        let parent =
            field_names(schema).find(|parent| field_names(&schema["properties"][parent]).any(|f| f == known))?;
        Some(format!("{parent}.{known}"))
    };
    let near = || nearest(known, field_names(schema)).or_else(|| nearest(written, field_names(schema)));
    near().map(String::from).or_else(one_level_down)
}

fn unknown_field(meant: Option<&str>, schema: &Value) -> String {
    match meant {
        Some(meant) => format!("unknown field; did you mean {meant:?}?"),
        None => format!("unknown field; the fields here are {}", field_names(schema).collect::<Vec<_>>().join(", ")),
    }
}

fn choices(schema: &Value) -> String {
    format!("one of {}", texts(&schema["enum"]).collect::<Vec<_>>().join(", "))
}

fn spelling(text: &str, schema: &Value) -> Verdict {
    if schema.get("enum").is_some() && !texts(&schema["enum"]).any(|choice| choice == text) {
        return Err(match nearest(text, texts(&schema["enum"])) {
            Some(meant) => format!("{text:?} is not {}; did you mean {meant}?", choices(schema)),
            None => format!("{text:?} is not {}", choices(schema)),
        });
    }
    match schema["format"].as_str() {
        Some("span") => text.parse::<Span>().map(drop),
        Some("size") => text.parse::<Size>().map(drop),
        Some("hostport") => text.parse::<crate::api::HostPort>().map(drop),
        Some("ulimit") => text.parse::<crate::api::Ulimit>().map(drop),
        Some("ip") => text.parse::<std::net::IpAddr>().map(drop).map_err(|_| format!("{text:?} is not an IP address")),
        Some("cpu") => text.parse::<Cpu>().map(drop),
        Some("timestamp") => text.parse::<Timestamp>().map(drop),
        Some("uid") => text.parse::<Uid>().map(drop),
        _ => Ok(()),
    }
}

fn integer(number: &serde_json::Number, schema: &Value) -> Verdict {
    let (least, most): (i128, i128) = match schema["format"].as_str() {
        Some("uint16") => (0, u16::MAX.into()),
        Some("uint32") => (0, u32::MAX.into()),
        Some("int32") => (i32::MIN.into(), i32::MAX.into()),
        _ => (0, u64::MAX.into()),
    };
    match number.as_i128() {
        None => Err(format!("expected a whole number, found {number}")),
        Some(whole) if whole < 0 && least == 0 => Err(format!("must not be negative, and is {whole}")),
        Some(whole) if whole < least || whole > most => Err(format!("{whole} is out of range; the limit is {most}")),
        Some(_) => Ok(()),
    }
}
