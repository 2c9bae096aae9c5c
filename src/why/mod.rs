//! Explains a wait: the chain of records from the one asked about down to the cause, and what would end the wait.
//!
//! `berth why` and the live page both show the answer. Only this file calls the cluster; the others are pure.

pub mod advice;
pub mod answer;
mod change;
mod demand;
mod held;
pub mod question;
pub mod scene;
mod walk;

use std::collections::BTreeMap;

use self::answer::{Answer, answer};
use self::question::Question;
use crate::api::{Name, Object, Ref};
use crate::client::Client;

/// Explains what `record` waits for, and fetches only the records that are needed. The pure `answer` is run again
/// after each fetch, until it asks no question whose result is unknown.
pub async fn investigate(client: &Client, record: &Ref, home: &Name) -> anyhow::Result<Option<Answer>> {
    let mut known = BTreeMap::<Question, Vec<Object>>::new();
    loop {
        let mut open = None;
        let answer = answer(record, home, &mut |question| {
            known.get(&question).cloned().unwrap_or_else(|| {
                open.get_or_insert(question);
                Vec::new()
            })
        });
        let Some(question) = open else { return Ok(answer) };
        let records = match client.objects(&question.query()).await {
            // The explanation ends where the token's namespace does.
            Err(error) if error.code() == Some(403) && !known.is_empty() => {
                if let Question::Record(hidden) = &question {
                    for object in known.values_mut().flatten() {
                        *object = without_waits_for(object, hidden)?;
                    }
                }
                Vec::new()
            }
            records => records?,
        };
        known.insert(question, records);
    }
}

fn without_waits_for(object: &Object, hidden: &Ref) -> anyhow::Result<Object> {
    let mut record = serde_json::json!(object.to_exact_json());
    let conditions = record.pointer_mut("/status/conditions").and_then(serde_json::Value::as_array_mut);
    for condition in conditions.into_iter().flatten().filter_map(serde_json::Value::as_object_mut) {
        condition.retain(|field, value| field != "waitingFor" || *value != serde_json::json!(hidden));
    }
    Ok(crate::client::decode(object.kind(), record)?)
}
