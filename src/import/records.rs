//! Collects the records that the converters make, and keeps only what is valid.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Assumptions;
use super::field::{Field, Weight};
use super::units;
use crate::api::{self, API_VERSION, Kind, Ref};

/// Each round leaves one field out.
const MOST_ROUNDS: usize = 100;

pub struct Records<'a> {
    assumptions: &'a Assumptions,
    made: Vec<Value>,
    names: BTreeSet<Ref>,
}

impl<'a> Records<'a> {
    pub fn new(assumptions: &'a Assumptions) -> Self {
        Self { assumptions, made: Vec::new(), names: BTreeSet::new() }
    }

    pub fn take(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.made)
    }

    pub fn plugin(&self, wanted_by: Field) -> &'a str {
        let plugin = &self.assumptions.plugin;
        wanted_by.note(Weight::Differs, format!("its volume is assumed to be of the plugin {plugin}; see --plugin"));
        plugin
    }

    /// The spec of a volume of which the file says nothing.
    pub fn assumed_volume(&self, wanted_by: Field) -> Value {
        let Assumptions { plugin, capacity } = self.assumptions;
        wanted_by.note(
            Weight::Differs,
            format!("a new, empty volume of {capacity} on the plugin {plugin} is assumed; see --capacity and --plugin"),
        );
        json!({"plugin": plugin, "capacity": capacity, "createOn": "FirstUse"})
    }

    /// Notes what is refused at `origin`. Fields that are null, false or empty are left out.
    pub fn add(&mut self, origin: Field, kind: Kind, mut metadata: Value, spec: Value) {
        let written = metadata["name"].as_str().unwrap_or_default().to_owned();
        let name = units::name(&written);
        if name != written {
            origin.note(Weight::Differs, format!("the {} {written} is named {name}", kind.singular()));
        }
        metadata["name"] = json!(name);
        let mut record = json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec});
        for _ in 0..MOST_ROUNDS {
            prune(&mut record);
            let fault =
                match api::parse(kind, record.clone()).and_then(|object| api::validate(&object).map(|()| object)) {
                    Ok(object) if self.names.insert(object.reference()) => return self.made.push(record),
                    Ok(object) => {
                        return origin
                            .lose(format!("{} is left out, as an earlier record has that name", object.reference()));
                    }
                    Err(faults) => faults.into_iter().next(),
                };
            let Some(fault) = fault else { break };
            origin.note(Weight::Lost, format!("in {}/{name}, Berth refuses {fault}", kind.singular()));
            // Without its schedule a job would run at once, and without its address a port would be open more widely.
            let path = fault.path.strip_suffix(".hostIP").unwrap_or(&fault.path);
            if path.starts_with("spec.schedule") || !remove(&mut record, path) {
                break;
            }
        }
        origin.lose(format!("{}/{name} is left out", kind.singular()));
    }
}

fn prune(value: &mut Value) {
    let says_nothing = |value: &Value| value.is_null() || *value == false || *value == json!([]) || *value == json!({});
    match value {
        Value::Object(fields) => {
            fields.values_mut().for_each(prune);
            fields.retain(|_, value| !says_nothing(value));
        }
        Value::Array(items) => {
            items.iter_mut().for_each(prune);
            items.retain(|item| !says_nothing(item));
        }
        _ => {}
    }
}

/// Removes the field at a path such as `spec.tasks[0].env.A`, or the nearest thing above it that exists.
fn remove(value: &mut Value, path: &str) -> bool {
    let path = path.strip_prefix('.').unwrap_or(path);
    match value {
        Value::Array(items) => {
            let split = path.strip_prefix('[').and_then(|path| path.split_once(']'));
            let found =
                split.and_then(|(index, rest)| Some((index.parse().ok().filter(|index| *index < items.len())?, rest)));
            let Some((index, rest)): Option<(usize, _)> = found else { return false };
            if !remove(&mut items[index], rest) {
                items.remove(index);
            }
            true
        }
        Value::Object(fields) => {
            // A key may have dots of its own, so the longest that fits is taken.
            let fits = |key: &&String| {
                path.strip_prefix(*key).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            };
            let Some(key) = fields.keys().filter(fits).max_by_key(|key| key.len()).cloned() else { return false };
            let is_removed_below = fields.get_mut(&key).is_some_and(|inner| remove(inner, &path[key.len()..]));
            is_removed_below || !["spec", "metadata", "tasks"].contains(&&*key) && fields.remove(&key).is_some()
        }
        _ => false,
    }
}
