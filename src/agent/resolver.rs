//! How the name server asks the agent's loop where a job's allocations are.

use std::time::Duration;

use super::inputs::{Inbox, Input, Lookup};
use crate::api::{Endpoint, Key};

/// How long a query waits for the leader before it is answered from what the node already knows.
const LEADER_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Resolver(pub(super) Inbox);

impl Resolver {
    /// Returns an empty list for a job without allocations, and `None` if the node does not know
    /// the job and cannot ask.
    pub async fn endpoints(&self, job: &Key) -> Option<Vec<Endpoint>> {
        let ask = |may_wait| self.0.ask(move |reply| Input::Lookup(Lookup { job: job.clone(), may_wait, reply }));
        match tokio::time::timeout(LEADER_PATIENCE, ask(true)).await {
            Ok(Some(answer)) => answer,
            _ => ask(false).await?,
        }
    }
}
