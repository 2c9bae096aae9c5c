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
        let records = client.objects(&question.query()).await?;
        known.insert(question, records);
    }
}
