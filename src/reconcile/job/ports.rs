//! Chooses the ports for `hostPort: auto`. An Allocation has only fixed ports, so nothing after placement knows of these.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::api::{Allocation, HostPort, Task, Tasks, Uid, variables};

/// These are below the ports that Linux gives to outgoing connections.
pub const AUTOMATIC: Range<u16> = 20_000..30_000;

fn wanted(tasks: &[Task]) -> usize {
    tasks.iter().flat_map(|task| &task.ports).filter(|port| port.on_node().is_none()).count()
}

fn taken<'a>(tasks: &[Task], neighbours: impl Iterator<Item = &'a Allocation>) -> BTreeSet<u16> {
    let fixed = |tasks: &[Task]| {
        tasks.iter().flat_map(|task| &task.ports).filter_map(|port| port.on_node()).collect::<Vec<_>>()
    };
    let running = neighbours.filter(|other| !other.status.phase.is_finished());
    running.flat_map(|other| fixed(&other.spec.tasks)).chain(fixed(tasks)).collect()
}

pub fn has_room<'a>(tasks: &[Task], neighbours: impl Iterator<Item = &'a Allocation>) -> bool {
    wanted(tasks) == 0 || taken(tasks, neighbours).range(AUTOMATIC).count() + wanted(tasks) <= AUTOMATIC.len()
}

/// The tasks with their ports chosen, and named in their variables. The search begins at a place that the allocation's uid
/// gives, so a port that some other program has is not chosen again for the replacement.
pub fn assign<'a>(tasks: &mut Tasks, uid: Uid, neighbours: impl Iterator<Item = &'a Allocation>) {
    if wanted(tasks) == 0 {
        return;
    }
    let taken = taken(tasks, neighbours);
    let first = AUTOMATIC.start + uid.bits() as u16 % (AUTOMATIC.end - AUTOMATIC.start);
    let free = (first..AUTOMATIC.end).chain(AUTOMATIC.start..first).filter(|number| !taken.contains(number));
    let tasks = Arc::make_mut(tasks);
    let mut names = Vec::new();
    for (port, number) in
        tasks.iter_mut().flat_map(|task| &mut task.ports).filter(|port| port.on_node().is_none()).zip(free)
    {
        port.host_port = Some(HostPort::Fixed(number));
        if port.port == 0 {
            port.port = number;
        }
        if !port.name.is_empty() {
            names.push((variables::of_port(&port.name), number.to_string()));
        }
    }
    tasks.iter_mut().for_each(|task| task.env.extend(names.clone()));
}
