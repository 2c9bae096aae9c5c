//! Grants the leases under which nodes feed their watchdogs.

use std::time::Duration;

use super::state::Leader;
use crate::api::{Name, Node, Renewal, Txn};
use crate::store::Outcome;

/// The node asks again soon, so a store that hangs is not waited for.
const TIME_LIMIT: Duration = Duration::from_secs(4);
const ATTEMPTS: usize = 3;

/// Returns the renewal if it may be granted: the Node's record holds its promise, and this controller has led at some
/// moment since the node asked. Any later leader therefore begins to count the node's silence after the lease began.
pub async fn renew(leader: &Leader, node: &Name, link: u64, renewal: Renewal) -> Option<Renewal> {
    let is_granted = tokio::time::timeout(TIME_LIMIT, store(leader, node, link, renewal)).await.ok()??;
    is_granted.then_some(renewal)
}

async fn store(leader: &Leader, name: &Name, link: u64, renewal: Renewal) -> Option<bool> {
    for _ in 0..ATTEMPTS {
        let stored = {
            let view = leader.cluster.view();
            view.node(name).filter(|_| leader.state().links.is_current(name, link))?.clone()
        };
        // A release is always written. An earlier write of the promise may still be on its way, and must fail.
        if renewal.promise.is_some() && stored.status.armed == renewal.promise {
            return Some(leader.still_leads().await);
        }
        let mut node = Node::clone(&stored);
        node.status.armed = renewal.promise;
        let mut txn = Txn::default();
        txn.put(node.into());
        match leader.cluster.commit(txn, Some(leader.fence)).await.ok()? {
            Outcome::Committed(_) => return Some(true),
            Outcome::Conflict => {}
            Outcome::Deposed => break,
        }
    }
    None
}
