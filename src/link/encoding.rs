//! The link's messages as JSON, and what is made of one that cannot be read whole.
//!
//! The other end may be of a later release. A part that cannot be read never ends the link, never affects the other
//! parts of its message, and is never guessed at. serde's own errors may quote a secret, so none is passed on.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::{AllocationReport, CallError, Code, Down, EventType, Key, Orders, UnreadableOrder, Up, VolumeReport};

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    // The link's messages have string keys and no fallible field, so they always serialise.
    serde_json::to_vec(message).unwrap_or_default()
}

/// Records and orders are always parsed from a `str`. Each other source would compile a parser of its own for every type.
pub fn decode<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_str(str::from_utf8(json).map_err(serde::de::Error::custom)?)
}

/// Returns what the agent should act on, or `None` for a message that this release cannot read at all.
pub fn decode_down(json: &[u8]) -> Option<Down> {
    if let Ok(message) = decode(json) {
        return Some(message);
    }
    let message: Value = serde_json::from_slice(json).ok()?;
    if let Some(orders) = message.get("Orders") {
        return Some(Down::Orders(Box::new(readable_orders(orders))));
    }
    Some(Down::UnreadableCall { id: read(&message["Call"]["id"])? })
}

/// Returns what the leader should act on, which is nothing for a message that this release cannot read at all.
pub fn decode_up(json: &[u8]) -> Vec<Up> {
    if let Ok(message) = decode(json) {
        return vec![message];
    }
    let message: Value = serde_json::from_slice(json).unwrap_or_default();
    if let Some(reports) = message.get("Reports") {
        return readable_reports(reports);
    }
    failed_answer(&message["Answer"]).into_iter().collect()
}

fn read<T: DeserializeOwned>(value: &Value) -> Option<T> {
    serde_json::from_str(&value.to_string()).ok()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The orders of one kind, sorted by whether they can be read.
struct Sorted<Id, Order> {
    readable: Vec<(Id, Option<Order>)>,
    unreadable: Vec<UnreadableOrder<Id>>,
    /// Whether the id of every entry could be read.
    are_all_named: bool,
}

fn sort_orders<Id: DeserializeOwned, Order: DeserializeOwned>(list: &Value) -> Sorted<Id, Order> {
    let are_all_named = list.is_array() || list.is_null();
    let mut sorted = Sorted { readable: Vec::new(), unreadable: Vec::new(), are_all_named };
    for entry in items(list) {
        if let Some(order) = read(entry) {
            sorted.readable.push(order);
        } else if let Some(uid) = read(&entry[0]) {
            sorted.unreadable.push(UnreadableOrder { uid, key: read(&entry[1]["key"]).unwrap_or_default() });
        } else {
            sorted.are_all_named = false;
        }
    }
    sorted
}

fn readable_orders(orders: &Value) -> Orders {
    let allocations = sort_orders(&orders["allocations"]);
    let volumes = sort_orders(&orders["volumes"]);
    let bare: Option<Vec<_>> = read(orders.get("bare").unwrap_or(&Value::Array(Vec::new())));
    let are_allocations_named = allocations.are_all_named && bare.is_some();
    Orders {
        // Complete orders withdraw whatever they do not name, and an entry with no readable id may be about any record.
        complete: orders["complete"] == true && are_allocations_named && volumes.are_all_named,
        complete_without_storage: orders["complete_without_storage"] == true && are_allocations_named,
        labels: read(&orders["labels"]),
        watchdog: read(&orders["watchdog"]),
        allocations: allocations.readable,
        bare: bare.unwrap_or_default(),
        volumes: volumes.readable,
        endpoints: items(&orders["endpoints"]).iter().filter_map(read).collect(),
        unreadable_allocations: allocations.unreadable,
        unreadable_volumes: volumes.unreadable,
    }
}

/// A report that cannot be read proves nothing, so its record stays as it was. An allocation is given an Event.
fn readable_reports(reports: &Value) -> Vec<Up> {
    let mut allocations = Vec::new();
    let mut warnings = Vec::new();
    for report in items(&reports["allocations"]) {
        if let Some(report) = read::<AllocationReport>(report) {
            allocations.push(report);
        } else if let Some(key) = read::<Key>(&report["key"]) {
            warnings.push(Up::Event {
                allocation: Box::new(key),
                r#type: EventType::Warning,
                reason: "ReportUnreadable".into(),
                message: "the leader cannot read the agent's report, so the status is old; upgrade the controllers"
                    .into(),
            });
        }
    }
    let mut volumes = Vec::new();
    for report in items(&reports["volumes"]) {
        match read::<VolumeReport>(report) {
            Some(report) => volumes.push(report),
            None => {
                let attachment: Key = read(&report["key"]).unwrap_or_default();
                tracing::warn!(%attachment, "cannot read an agent's report; upgrade the controllers");
            }
        }
    }
    let mut messages = vec![Up::Reports { allocations, volumes }];
    messages.append(&mut warnings);
    messages
}

/// Turns an unreadable answer into an error. The call may have taken effect, and both errors used here allow for that.
fn failed_answer(answer: &Value) -> Option<Up> {
    let id = read(&answer["id"])?;
    let error = match read(&answer["result"]["Err"]["Answered"][1]) {
        Some(message) => CallError::Answered(Code::Unknown, message),
        None => CallError::NoAnswer("the leader cannot read the agent's answer; upgrade the controllers".into()),
    };
    Some(Up::Answer { id, result: Box::new(Err(error)) })
}
