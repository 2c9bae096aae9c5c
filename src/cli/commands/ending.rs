//! Follows Transfers or Backups to their end.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow};

use crate::api::{ConditionType, DEFAULT_NAMESPACE, Object, Record, Ref, Span, Spec, Wait};
use crate::cli::select;
use crate::cli::terminal::exit::Exit;
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::client::{Client, Mirror};
use crate::words::quoted;

/// How long a failure is kept back while its temporary records are being removed.
const CLEAN_UP_WITHIN: Span = Span::seconds(30);

pub enum End {
    NotYet,
    /// What to say after the record's name.
    Done(String),
    Failed {
        cause: Wait,
        is_cleaned_up: bool,
    },
}

/// Returns the records as they were when they were done. It fails as soon as one of them has.
pub async fn follow<S: Spec>(
    client: &Client,
    records: Vec<Record<S>>,
    progress: &mut Progress,
    end_of: impl Fn(&Record<S>) -> End,
) -> anyhow::Result<Vec<Record<S>>>
where
    Object: From<Record<S>>,
{
    let names: Vec<_> = records.iter().map(Record::reference).collect();
    let mut mirror = Mirror::open(client, &select::covering(&names)).await?;
    let mut done = BTreeMap::new();
    let mut failed = None;
    let mut judge_one = |mirror: &Mirror, made: &Record<S>| {
        let Some(now) = mirror.get::<S>(&made.key()).filter(|it| it.uid() == made.uid()) else {
            return Standing::Failed("was deleted".into());
        };
        match end_of(now) {
            End::NotYet => {
                Standing::Waiting(progress::unmet(&now.clone().into(), ConditionType::Ready).unwrap_or_default())
            }
            End::Done(how) => {
                done.insert(made.key(), now.clone());
                Standing::Done(how)
            }
            End::Failed { cause, .. } => {
                failed = Some(made.key());
                Standing::Failed(format!("has failed: {}: {}", cause.reason, cause.message))
            }
        }
    };
    let judge = |mirror: &Mirror| records.iter().map(|it| (it.reference(), judge_one(mirror, it))).collect();
    let Err(error) = progress.follow(&mut mirror, judge).await else {
        return records.iter().map(|it| done.remove(&it.key()).context("a record was named twice")).collect();
    };
    let Some(key) = failed else {
        let is_late = matches!(error.downcast_ref(), Some(Exit::Deadline(_)));
        return Err(if is_late { error.context("it goes on until it is deleted") } else { error });
    };
    let cleaned_up = async {
        let is_cleaning = |record: &Record<S>| matches!(end_of(record), End::Failed { is_cleaned_up: false, .. });
        while mirror.get::<S>(&key).is_some_and(is_cleaning) && mirror.changed().await.is_ok() {}
    };
    let _ = tokio::time::timeout(CLEAN_UP_WITHIN.0, cleaned_up).await;
    Err(anyhow!("{error}\n`{}` says what to do", command("why", &Ref::new(S::KIND, &key))))
}

/// A command about one record, for the user to copy.
pub fn command(verb: &str, record: &Ref) -> String {
    let command = format!("berth {verb} {}", quoted(&record.to_string()));
    if record.namespace.is_empty() || record.namespace == DEFAULT_NAMESPACE {
        command
    } else {
        format!("{command} -n {}", quoted(&record.namespace))
    }
}
