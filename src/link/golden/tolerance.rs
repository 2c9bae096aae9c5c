//! Golden messages, altered as a later release might alter them.

use serde_json::{Value, json};

use super::messages::golden;
use crate::api::{CallError, Capability, Code, Down, Driver, EventType, Orders, Up};
use crate::link::encoding::{decode_down, decode_up, encode};

fn sample(file: &str, variant: &str) -> Value {
    let messages = golden("release-1", file);
    let mut messages = messages.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    messages.find(|message| message.get(variant).is_some()).unwrap()
}

fn orders_with(pointer: &str, field: &str, value: Value) -> Orders {
    let mut message = sample("down.jsonl", "Orders");
    message["Orders"].pointer_mut(pointer).unwrap()[field] = value;
    let Some(Down::Orders(orders)) = decode_down(&encode(&message)) else { unreachable!("the orders were lost") };
    *orders
}

#[test]
fn an_unknown_message_means_nothing() {
    for message in [json!("Reboot"), json!({"Reboot": {"id": 1}}), json!(7)] {
        assert_eq!(decode_down(&encode(&message)), None);
        assert_eq!(decode_up(&encode(&message)), []);
    }
}

#[test]
fn an_order_that_cannot_be_read_is_named_and_the_others_stand() {
    let orders = orders_with("/allocations/0/1/spec/tasks/0", "gpus", json!(1));
    assert_eq!(orders.unreadable_allocations[0].key.to_string(), "default/db-0");
    assert!(orders.allocations.iter().all(|(uid, _)| *uid != orders.unreadable_allocations[0].uid));
    assert!(orders.complete && orders.labels.is_some());
    assert_eq!([orders.allocations.len(), orders.volumes.len(), orders.endpoints.len()], [1, 2, 1]);

    let orders = orders_with("/volumes/0/1", "phase", json!("Moving"));
    assert_eq!(orders.unreadable_volumes[0].key.to_string(), "default/data-a");
    assert_eq!([orders.allocations.len(), orders.volumes.len()], [2, 1]);
}

#[test]
fn bare_orders_stand_beside_one_that_cannot_be_read() {
    let mut message = sample("down.jsonl", "Orders");
    message["Orders"]["bare"] = json!(["00000000-0000-4000-8000-000000000009"]);
    message["Orders"]["volumes"][0][1]["phase"] = json!("Moving");
    let Some(Down::Orders(orders)) = decode_down(&encode(&message)) else { unreachable!("the orders were lost") };
    assert_eq!((orders.complete, orders.bare.len(), orders.unreadable_volumes.len()), (true, 1, 1));
}

#[test]
fn orders_with_a_nameless_entry_withdraw_nothing_by_omission() {
    assert!(!orders_with("", "volumes", json!([{"uid": "elsewhere"}])).complete);
    assert!(!orders_with("", "allocations", json!({"packed": "AAAA"})).complete);
    assert!(!orders_with("", "bare", json!({"packed": "AAAA"})).complete);
}

#[test]
fn a_call_that_cannot_be_read_can_still_be_answered() {
    let mut message = sample("down.jsonl", "Call");
    message["Call"]["call"]["request"] = json!({"ModifyVolume": {"disk": "vol-1"}});
    assert_eq!(decode_down(&encode(&message)), Some(Down::UnreadableCall { id: 7 }));
}

#[test]
fn an_answer_that_cannot_be_read_leaves_open_whether_the_call_took_effect() {
    let error_of = |result: Value| match &decode_up(&encode(&json!({"Answer": {"id": 7, "result": result}})))[..] {
        [Up::Answer { id: 7, result }] => result.clone().unwrap_err(),
        other => unreachable!("{other:?}"),
    };
    assert!(matches!(error_of(json!({"Ok": "Modified"})), CallError::NoAnswer(_)));
    let unknown_code = json!({"Err": {"Answered": ["Overheated", "too hot"]}});
    assert_eq!(error_of(unknown_code), CallError::Answered(Code::Unknown, "too hot".into()));
}

#[test]
fn a_report_with_an_unknown_phase_fails_alone() {
    let mut message = sample("up.jsonl", "Reports");
    message["Reports"]["allocations"][0]["phase"] = json!("Paused");
    let messages = decode_up(&encode(&message));
    let [Up::Reports { allocations, volumes }, Up::Event { allocation, reason, .. }] = &messages[..] else {
        unreachable!("{messages:?}")
    };
    assert_eq!(allocations.iter().map(|report| report.key.to_string()).collect::<Vec<_>>(), ["default/web-0"]);
    assert_eq!(volumes.len(), 1);
    assert_eq!(format!("{allocation} {reason}"), "default/db-0 ReportUnreadable");
}

#[test]
fn descriptive_values_have_a_catch_all() {
    let mut message = sample("up.jsonl", "Machine");
    message["Machine"]["drivers"] = json!(["Wasm", "Process"]);
    let messages = decode_up(&encode(&message));
    assert!(matches!(&messages[..], [Up::Machine(machine)] if machine.drivers == [Driver::Process]));

    let mut message = sample("up.jsonl", "Event");
    message["Event"]["type"] = json!("Alarm");
    assert!(matches!(decode_up(&encode(&message))[..], [Up::Event { r#type: EventType::Warning, .. }]));

    let mut message = sample("up.jsonl", "Reports");
    message["Reports"]["allocations"][0]["plugin"]["fingerprint"]["capabilities"] = json!(["Modify", "Stage"]);
    let messages = decode_up(&encode(&message));
    let [Up::Reports { allocations, .. }] = &messages[..] else { unreachable!("{messages:?}") };
    let fingerprint = allocations[0].plugin.as_ref().unwrap().fingerprint.as_ref().unwrap();
    assert_eq!(fingerprint.capabilities, [Capability::Stage].into());
}
