//! What the state machine asks the agent to do.

use std::collections::BTreeMap;

use super::entry::Entry;
use super::mount_step::VolumeCall;
use super::task::TaskRef;
use crate::api::{AllocationId, AttachmentId, EventType, Key, Name};

#[derive(Debug, Default)]
pub struct Plan {
    /// To be written, all or none, before the actions are taken or a report is sent.
    pub entries: Vec<Entry>,
    /// The journal must then survive a power cut, and not only this process's end.
    pub sync: bool,
    pub actions: Vec<Action>,
}

/// An action on a task is answered by `observe_task`, and a call by `observe_call`.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Inspect(TaskRef),
    Pull(TaskRef),
    /// Has no answer, and neither has the pull.
    CancelPull(TaskRef),
    /// `attachments` gives the attachment behind each of the allocation's volumes.
    Start {
        task: TaskRef,
        attachments: BTreeMap<Name, AttachmentId>,
    },
    /// Tell of the running task's checks and plugin health, and at last of its exit.
    Watch(TaskRef),
    Stop(TaskRef),
    /// Delete all that the task has left.
    Remove(TaskRef),
    /// A plugin instance's settings have changed. Has no answer.
    Retune(AllocationId),
    Call(Box<VolumeCall>),
    /// Has no answer.
    Event {
        allocation: Key,
        r#type: EventType,
        reason: &'static str,
        message: String,
    },
}
