//! How the name server asks the agent's loop where a job's allocations are.

use std::time::Duration;

use super::inputs::{Inbox, Input, Lookup};
use crate::api::{Endpoint, Key};

/// How long a query waits for the leader before it makes do with what is known.
const LEADER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Resolver(pub(super) Inbox);

impl Resolver {
    /// Empty for a job without copies. Nothing if the node has not heard of the job and cannot ask.
    pub async fn endpoints(&self, job: &Key) -> Option<Vec<Endpoint>> {
        let ask = |may_wait| self.0.ask(move |reply| Input::Lookup(Lookup { job: job.clone(), may_wait, reply }));
        match tokio::time::timeout(LEADER_PATIENCE, ask(true)).await {
            Ok(Some(answer)) => answer,
            _ => ask(false).await?,
        }
    }
}
