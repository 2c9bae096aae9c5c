//! `berth wait`.

use anyhow::bail;

use super::jsonpath::{self, Path};
use crate::api::{ConditionStatus, ConditionType, Object, Ref, Span, Uid};
use crate::cli::select::{self, Selection, Targets};
use crate::cli::terminal::progress::{self, Progress, Standing};
use crate::client::Mirror;
use crate::words::{cause, listed};

/// Wait until records meet a condition, or are gone
///
/// A status counts only once it speaks of the record's present spec. A named record need not exist yet.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth wait --for=condition=Ready jobs --all
  berth wait --for=jsonpath='{.status.nodesHealthy}'=3 plugin/disks --timeout 2m
  berth wait --for=delete volume/data")]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// condition=TYPE[=False], jsonpath={PATH}[=VALUE], create or delete
    #[arg(long = "for", value_name = "GOAL", value_parser = goal)]
    goal: Goal,
    /// Every record of the kind in the namespace
    #[arg(long)]
    all: bool,
    /// How long to wait; 0 looks once
    #[arg(long, default_value = "30s", value_name = "DURATION")]
    timeout: Span,
}

#[derive(Clone, Debug, PartialEq)]
enum Goal {
    Create,
    Delete,
    Condition(ConditionType, ConditionStatus),
    /// If no value is given, the field only has to exist.
    Value(Path, Option<String>),
}

fn goal(text: &str) -> Result<Goal, String> {
    match text.split_once('=').unwrap_or((text, "")) {
        ("create", "") => Ok(Goal::Create),
        ("delete", "") => Ok(Goal::Delete),
        ("condition", condition) => {
            let (name, status) = condition.split_once('=').unwrap_or((condition, "True"));
            let types = ConditionType::ALL;
            let r#type = types.into_iter().find(|r#type| r#type.to_string().eq_ignore_ascii_case(name));
            let statuses = [ConditionStatus::True, ConditionStatus::False];
            let status = statuses.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(status));
            let r#type = r#type.ok_or_else(|| format!("the conditions are {}", listed(types)))?;
            Ok(Goal::Condition(r#type, status.ok_or("a condition is True or False")?))
        }
        ("jsonpath", test) => {
            let parts = test.trim_start_matches('\'').strip_prefix('{').and_then(|test| test.split_once('}'));
            let (path, value) = parts.ok_or("write the path in braces, like jsonpath='{.status.ready}'=3")?;
            let value = match value.trim_start_matches('\'') {
                "" => None,
                value => Some(jsonpath::unquoted(value.strip_prefix('=').ok_or("write = before the value")?).into()),
            };
            Ok(Goal::Value(path.parse()?, value))
        }
        _ => Err("write condition=TYPE[=False], jsonpath={PATH}[=VALUE], create or delete".into()),
    }
}

impl Goal {
    /// The failure that makes waiting pointless: a job's run, a Transfer or a Backup has failed for good.
    fn defeat(&self, object: Option<&Object>) -> Option<Standing> {
        let can_end = |it: &Object| matches!(it, Object::Transfer(_) | Object::Backup(_));
        let success = |it| {
            Self::Condition(
                if can_end(it) { ConditionType::Ready } else { ConditionType::Complete },
                ConditionStatus::True,
            )
        };
        let object = object.filter(|it| *self == success(it) && !matches!(it, Object::Repository(_)))?;
        Some(progress::readiness(object)).filter(|standing| matches!(standing, Standing::Failed(_)))
    }

    /// Why the goal is not met, or `None` if it is.
    fn unmet(&self, object: Option<&Object>) -> Option<String> {
        let Some(object) = object else { return (*self != Self::Delete).then(|| "it does not exist".into()) };
        match self {
            Self::Create => None,
            Self::Delete if object.metadata().is_deleting() => {
                Some(progress::unmet(object, ConditionType::Ready).unwrap_or_else(|| "it is being deleted".into()))
            }
            Self::Delete => Some("it has not been deleted".into()),
            Self::Condition(r#type, wanted) => {
                progress::staleness(object).or_else(|| match object.conditions().get(*r#type) {
                    Some(condition) if condition.status == *wanted => None,
                    Some(condition) => Some(format!("{type} is {}: {}", condition.status, cause(condition))),
                    None if r#type.is_implied() && *wanted == ConditionStatus::True => None,
                    None => Some(format!("it has no {type} condition")),
                })
            }
            Self::Value(path, wanted) => {
                progress::staleness(object).or_else(|| match path.texts(&object.to_exact_json()) {
                    found if found.is_empty() => Some("it has no such field".into()),
                    found if wanted.as_ref().is_none_or(|wanted| found.iter().all(|value| value == wanted)) => None,
                    found => Some(format!("the value is {}", listed(found))),
                })
            }
        }
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let session = options.selection.cluster.session()?;
    let mut progress = Progress::quiet(options.timeout);
    let targets = options.selection.deliberate_targets(&session, options.all)?;
    let (mut mirror, records, is_named) = match targets {
        Targets::Named(records) => (Mirror::open(&session.client, &select::covering(&records)).await?, records, true),
        Targets::Matching(queries) => {
            let mirror = Mirror::open(&session.client, &queries).await?;
            let records = mirror.objects().map(Object::reference).collect();
            (mirror, records, false)
        }
    };
    let goal = &options.goal;
    if records.is_empty() && *goal != Goal::Delete {
        bail!("no record matches");
    }
    let uids: Vec<_> = records.iter().map(|record| mirror.object(record).map(|object| object.metadata().uid)).collect();
    let judge = |mirror: &Mirror| {
        let judge_one = |(record, uid): (&Ref, &Option<Uid>)| {
            // A new record with the same name has another uid, so the old one still counts as deleted.
            let object =
                mirror.object(record).filter(|object| *goal != Goal::Delete || Some(object.metadata().uid) == *uid);
            let standing = match goal.unmet(object) {
                None => Standing::Done("condition met".into()),
                Some(_) if object.is_none() && !is_named => Standing::Failed("has gone, or no longer matches".into()),
                Some(why) => goal.defeat(object).unwrap_or(Standing::Waiting(why)),
            };
            (record.clone(), standing)
        };
        records.iter().zip(&uids).map(judge_one).collect()
    };
    progress.follow(&mut mirror, judge).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Job, JobSpec, Key, Timestamp};

    fn ready_job(generation: u64) -> Object {
        let mut job = Job::new(&Key::new("default", "db"), JobSpec::default());
        job.metadata.generation = generation;
        job.status.observed_generation = 1;
        job.status.ready = 3;
        job.status.conditions.set(ConditionType::Ready, Ok(()), Timestamp::default());
        job.into()
    }

    #[test]
    fn a_status_counts_only_for_the_present_spec() {
        for text in ["condition=ready", "condition=Ready=true", "jsonpath={.status.ready}=3", "jsonpath='{.status}'"] {
            assert_eq!(goal(text).unwrap().unmet(Some(&ready_job(1))), None, "{text}");
            assert!(goal(text).unwrap().unmet(Some(&ready_job(2))).is_some(), "{text}");
        }
    }

    #[test]
    fn another_value_does_not_meet_the_goal() {
        for text in ["condition=Ready=False", "condition=Updated", "jsonpath={.status.ready}=2", "delete"] {
            assert!(goal(text).unwrap().unmet(Some(&ready_job(1))).is_some(), "{text}");
        }
        assert!(goal("condition=Available").unwrap_err().contains("Ready"));
    }
}
