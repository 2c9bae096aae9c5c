//! Whether an agent may be the node that it says it is. A name belongs to one data folder until the node is fenced.

use super::liveness::is_recorded_as_off;
use super::node::take_machine;
use crate::api::*;
use crate::view::{View, global};

/// Whether this is the agent that the Node of its name belongs to.
pub fn is_owner(view: &View, hello: &Hello) -> bool {
    view.node(&hello.node).is_some_and(|node| node.status.identity == identity(hello))
}

fn identity(hello: &Hello) -> Name {
    short_digest(&hello.key, 32)
}

/// A step that rests on a fenced node's silence is guarded by the Node's revision, so this write makes it fail.
fn on_return(stored: &Node) -> Option<Node> {
    if !stored.spec.fenced || stored.status.heartbeating {
        return None;
    }
    let mut node = stored.clone();
    node.status.heartbeating = true;
    Some(node)
}

/// The Node to store before the agent is welcomed, if there is any; or the reason to refuse it.
pub fn admit(view: &View, hello: &Hello, invited: bool, now: Timestamp, uid: Uid) -> Result<Option<Node>, String> {
    let name = &hello.node;
    if is_owner(view, hello) {
        return Ok(view.node(name).and_then(|node| on_return(node)));
    }
    if !invited {
        return Err(format!(
            "node {name} is not known by this key, and the join token is not valid; copy a current one"
        ));
    }
    let mut node = match view.node(name) {
        None => {
            let mut node = Node::new(&global(name), NodeSpec::default());
            node.metadata.stamp(Kind::Node, uid, now);
            node
        }
        Some(node) if node.status.identity.is_empty() => Node::clone(node),
        Some(node) if !node.spec.fenced => {
            return Err(format!(
                "the name {name} belongs to another agent's data folder; choose another --name, \
                 or, if that machine is off for good, run `berth fence {name}`"
            ));
        }
        Some(node) if !is_recorded_as_off(node) => {
            return Err(format!("the fenced machine {name} has not been found silent yet; trying again"));
        }
        Some(node)
            if view.is_recovering() || view.allocations_on_node(&node.key()).iter().any(|left| left.is_wanted()) =>
        {
            return Err(format!("what the fenced machine {name} ran is still being replaced; trying again"));
        }
        // The fence was about the old machine, whose key no longer opens anything.
        Some(node) => {
            let mut node = Node::clone(node);
            (node.spec.fenced, node.metadata.generation) = (false, node.metadata.generation + 1);
            node
        }
    };
    node.status.identity = identity(hello);
    take_machine(&mut node, &hello.machine);
    validate(&node.clone().into()).map_err(|errors| {
        let causes: Vec<_> = errors.iter().take(3).map(ToString::to_string).collect();
        format!("the node's name or labels are not valid: {}", causes.join("; "))
    })?;
    Ok(Some(node))
}
