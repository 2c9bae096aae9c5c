//! A FencePolicy's status: whether it could fence each of its nodes.

use super::settings::Methods;
use super::{LOOK_AGAIN, check};
use crate::api::{FencePolicy, Node, Reason, Wait};
use crate::reconcile::draft::{Draft, as_count};
use crate::reconcile::moments;

pub fn plan(draft: &mut Draft, stored: &FencePolicy) {
    let view = draft.view;
    draft.count_reads(view.nodes.len());
    let own_methods = |node: &Node| {
        let Methods { power, watchdog } = Methods::of(view, node);
        Methods {
            power: power.filter(|(policy, _)| policy.uid() == stored.uid()),
            watchdog: watchdog.filter(|(policy, _)| policy.uid() == stored.uid()),
        }
    };
    let nodes = view.nodes.iter().map(|node| (&**node, own_methods(node)));
    let nodes: Vec<_> = nodes.filter(|(_, methods)| methods.policies().next().is_some()).collect();
    let with_watchdog = || nodes.iter().filter(|(_, methods)| methods.watchdog.is_some()).map(|(node, _)| *node);
    let mut policy = stored.clone();
    policy.status.nodes = as_count(nodes.len());
    policy.status.armed = as_count(with_watchdog().filter(|node| node.status.armed.is_some()).count());
    let verdict = match stored.spec.disarmed {
        true => Err(disarming(with_watchdog())),
        false => readiness(draft, &nodes),
    };
    draft.set_ready(&mut policy, verdict);
    draft.save(stored, policy);
    moments::wake_after(draft, LOOK_AGAIN);
}

fn disarming<'a>(mut nodes: impl Iterator<Item = &'a Node>) -> Wait {
    match nodes.find(|node| node.status.heartbeating && (node.status.watchdog.wanted || node.status.armed.is_some())) {
        Some(node) => Wait::new(Reason::WaitingForAgent, format!("node {} is disarming its watchdog", node.name())),
        None => Wait::new(Reason::Disarmed, "it is disarmed, so a lost node waits for `berth fence`"),
    }
}

fn readiness(draft: &Draft, nodes: &[(&Node, Methods)]) -> Result<(), Wait> {
    if nodes.is_empty() {
        let message =
            "it is used for no node: none matches nodeSelector, or a policy with an earlier name has them all";
        return Err(Wait::new(Reason::NoNodes, message));
    }
    let mut unchecked = None;
    for (node, methods) in nodes {
        if !check::verdict(draft.view, node, methods)? {
            unchecked.get_or_insert(node.name());
        }
    }
    unchecked.map_or(Ok(()), |node| Err(Wait::new(Reason::WaitingForAgent, format!("node {node} is being checked"))))
}
