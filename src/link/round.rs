//! One round of looking for the leader among the controllers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use crate::credentials::DialError;

const DEADLINE: Duration = Duration::from_secs(5);
/// The head start of each controller over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// While one controller hangs, the others may elect a new leader, so they are asked again.
const ASK_AGAIN: Duration = Duration::from_millis(500);
/// Limits how many addresses are tried when each controller points to another as the leader.
const MAX_ADDRESSES: usize = 64;

pub(super) enum Answer<T> {
    Leads(T),
    Follows(String),
}

/// Returns the first controller that says it leads.
pub(super) async fn find_leader<T, F>(known: Vec<String>, ask: impl Fn(String) -> F) -> Result<(String, T), DialError>
where
    F: Future<Output = Result<Answer<T>, DialError>>,
{
    let deadline = Instant::now() + DEADLINE;
    let mut waiting = VecDeque::from(known);
    let mut attempts = FuturesUnordered::new();
    let mut silent = BTreeSet::new();
    let mut failed = BTreeMap::new();
    loop {
        waiting.retain(|address| !silent.contains(address) && !failed.contains_key(address));
        if let Some(address) = waiting.pop_front() {
            silent.insert(address.clone());
            let attempt = ask(address.clone());
            attempts.push(async move { (address, attempt.await) });
        }
        let next_start = Instant::now() + if waiting.is_empty() { ASK_AGAIN } else { STAGGER };
        tokio::select! {
            biased;
            finished = attempts.next() => {
                let Some((address, answer)) = finished else { break };
                silent.remove(&address);
                let error = match answer {
                    Ok(Answer::Leads(leader)) => return Ok((address, leader)),
                    Ok(Answer::Follows(leader)) => {
                        let error = DialError::Unreachable(format!("{address} says that {leader} leads"));
                        waiting.push_front(leader);
                        error
                    }
                    Err(error) => error,
                };
                failed.insert(address, error);
                if failed.len() >= MAX_ADDRESSES {
                    break;
                }
            }
            () = sleep_until(deadline) => break,
            () = sleep_until(next_start) => if waiting.is_empty() {
                waiting.extend(std::mem::take(&mut failed).into_keys());
            },
        }
    }
    let reasons = failed.values().map(DialError::to_string);
    let reasons: Vec<_> = reasons.chain(silent.iter().map(|address| format!("{address} does not answer"))).collect();
    let lasting = failed.values().any(|error| matches!(error, DialError::Misconfigured(_)));
    Err(if lasting { DialError::Misconfigured } else { DialError::Unreachable }(reasons.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Controllers act as they are named; `heir` takes over from `frozen` after two seconds.
    async fn round(known: &[&str]) -> (Result<String, DialError>, Duration) {
        let start = Instant::now();
        let ask = |address: String| async move {
            match address.as_str() {
                "leader" => Ok(Answer::Leads(())),
                "heir" if start.elapsed() >= Duration::from_secs(2) => Ok(Answer::Leads(())),
                "heir" => Ok(Answer::Follows("frozen".into())),
                "frozen" => std::future::pending().await,
                "follower" => Ok(Answer::Follows("leader".into())),
                "vain" => Ok(Answer::Follows("vain".into())),
                _ => Err(DialError::Unreachable(format!("{address}: refused"))),
            }
        };
        let found = find_leader(known.iter().map(|&address| address.into()).collect(), ask).await;
        (found.map(|(address, ())| address), start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_pointer_is_followed_at_once_and_before_the_rest() {
        assert_eq!(round(&["dead", "follower", "frozen"]).await, (Ok("leader".into()), Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn a_frozen_controller_costs_only_its_head_start() {
        assert_eq!(round(&["frozen", "leader"]).await, (Ok("leader".into()), STAGGER));
    }

    #[tokio::test(start_paused = true)]
    async fn the_heir_of_a_frozen_leader_is_found_within_the_round() {
        let (found, took) = round(&["frozen", "heir"]).await;
        assert_eq!(found, Ok("heir".into()));
        assert!(took <= Duration::from_secs(2) + ASK_AGAIN, "{took:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_round_without_a_leader_ends_and_says_what_each_controller_did() {
        let error = |text: &str| Err(DialError::Unreachable(text.into()));
        assert_eq!(round(&["dead", "vain"]).await, (error("dead: refused; vain says that vain leads"), Duration::ZERO));
        assert_eq!(round(&["frozen", "dead"]).await, (error("dead: refused; frozen does not answer"), DEADLINE));
    }
}
