//! Whether an agent may be the node that it says it is. A name belongs to one data folder until the node is fenced.

use super::Recognition;
use super::liveness::is_recorded_as_off;
use super::node::take_machine;
use crate::api::{Hello, Kind, Name, Node, NodeSpec, Timestamp, Uid, short_digest, validate};
use crate::view::{View, global};

/// Why an agent gets no link.
#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub message: String,
    /// Another machine is the node, so this agent should stop what it runs.
    pub must_stand_down: bool,
}

impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self { message, must_stand_down: false }
    }
}

/// The Node of the agent's name, if the agent has its key.
pub fn node_with_key<'a>(view: &'a View, hello: &Hello) -> Option<&'a Node> {
    view.node(&hello.node).map(|node| &**node).filter(|node| node.status.identity == identity(hello))
}

fn identity(hello: &Hello) -> Name {
    short_digest(&hello.key, 32)
}

/// The Node to store when its own agent links again, if anything could otherwise rest on what is no longer true.
fn on_return(view: &View, stored: &Node, hello: &Hello) -> Option<Node> {
    let mut node = stored.clone();
    // A step that relies on the node's silence is guarded by the Node's revision, so this write makes that step fail.
    node.status.heartbeating |=
        stored.spec.fenced || stored.status.armed.is_some() || view.count(Kind::FencePolicy) > 0;
    // The agent may have lost its journal, or the record may come from a backup.
    node.status.armed.take_if(|promise| Some(*promise) != hello.promise);
    (node != *stored).then_some(node)
}

/// The Node to store before the agent is welcomed, if any. `recognition` is present if the agent has the Node's key.
pub fn admit(
    view: &View,
    hello: &Hello,
    recognition: Option<Recognition>,
    invited: bool,
    now: Timestamp,
    uid: Uid,
) -> Result<Option<Node>, Refusal> {
    let name = &hello.node;
    // Berth's own fence says that the machine does not write, and not that it has given up its name.
    let is_fenced = view.node(name).is_some_and(|node| node.is_fenced_by_person());
    let intent = view.node(name).and_then(|node| node.status.power_off.as_ref());
    if intent.is_some_and(|intent| intent.may_land.is_some()) {
        return Err(format!(
            "node {name} was lost, and an order to switch it off may still land; it is let in once none can"
        )
        .into());
    }
    match recognition {
        Some(Recognition::Owner) => Ok(view.node(name).and_then(|node| on_return(view, node, hello))),
        Some(Recognition::Moved) => Ok(view.node(name).map(|stored| {
            let mut node = Node::clone(stored);
            node.status.refused_copies.clear();
            take_machine(&mut node, &hello.machine);
            node
        })),
        Some(Recognition::Undecided) => Err(format!("node {name} has a link that may still be alive").into()),
        Some(Recognition::Clone { runs_elsewhere }) if !is_fenced => Err(Refusal {
            message: format!(
                "this data folder is a copy of node {name}'s, or has been moved. Give a copy an empty --data-dir \
                 and a --name of its own. If no task of {name} runs anywhere, run `berth fence {name}` once it is lost"
            ),
            must_stand_down: runs_elsewhere,
        }),
        // The node is fenced, which declares that none of its tasks runs anywhere, so the clone may take its name.
        // Having the node's key counts as having a join token.
        Some(Recognition::Clone { runs_elsewhere }) => {
            let must_stand_down = runs_elsewhere || view.node(name).is_some_and(|node| is_recorded_as_off(node));
            take_name(view, hello, true, now, uid).map(Some).map_err(|message| Refusal { message, must_stand_down })
        }
        None => Ok(Some(take_name(view, hello, invited, now, uid)?)),
    }
}

/// Gives the name to this agent if it is free: new, never joined, or of a machine that is fenced and silent.
fn take_name(view: &View, hello: &Hello, invited: bool, now: Timestamp, uid: Uid) -> Result<Node, String> {
    let name = &hello.node;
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
        Some(node) if !node.is_fenced_by_person() => {
            return Err(format!(
                "the name {name} belongs to another agent's data folder; choose another --name, \
                 or, if that machine is off for good, run `berth fence {name}`"
            ));
        }
        Some(node) if !is_recorded_as_off(node) => {
            return Err(format!("the fenced machine {name} has not been found silent yet"));
        }
        Some(node)
            if view.is_recovering() || view.allocations_on_node(&node.key()).iter().any(|left| left.is_wanted()) =>
        {
            return Err(format!("what the fenced machine {name} ran is still being replaced"));
        }
        // The fence applied to the old machine, which no longer has this name.
        Some(node) => {
            let mut node = Node::clone(node);
            node.spec.fenced = false;
            node.metadata.generation += 1;
            node
        }
    };
    node.status.identity = identity(hello);
    node.status.boot = hello.boot.clone();
    node.status.fence = None;
    node.status.armed = None;
    node.status.refused_copies.clear();
    node.status.machine.place = Name::default();
    take_machine(&mut node, &hello.machine);
    validate(&node.clone().into()).map_err(|errors| {
        let causes: Vec<_> = errors.iter().take(3).map(ToString::to_string).collect();
        format!("the node's name or labels are not valid: {}", causes.join("; "))
    })?;
    Ok(node)
}
