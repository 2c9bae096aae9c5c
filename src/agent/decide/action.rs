//! What the state machine asks the agent to do.

use std::collections::BTreeMap;

use super::entry::Entry;
use super::mount_step::VolumeCall;
use super::task::TaskRef;
use crate::api::{AllocationId, AttachmentId, EventType, Key, Name, Span};

#[derive(Debug, Default)]
pub struct Plan {
    /// These must be written to the journal, all or none, before the actions are taken or a report is sent.
    pub entries: Vec<Entry>,
    /// Whether the write must be synced, so that it survives a power cut and not only the end of this process.
    pub sync: bool,
    pub actions: Vec<Action>,
}

/// An action on a task is answered by `observe_task`, and a call by `observe_call`.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Inspect(TaskRef),
    Pull(TaskRef),
    /// This action gets no answer, and the cancelled pull gets none either.
    CancelPull(TaskRef),
    /// `attachments` gives the attachment behind each of the allocation's volumes.
    Start {
        task: TaskRef,
        attachments: BTreeMap<Name, AttachmentId>,
    },
    /// Make a `Start` that hangs give its answer. This action gets none of its own.
    InterruptStart(TaskRef),
    /// Report the running task's checks and plugin health, and finally its exit.
    Watch(TaskRef),
    Stop(TaskRef),
    /// Delete all that the task has left.
    Remove(TaskRef),
    /// A plugin instance's settings have changed. This action gets no answer.
    Retune(AllocationId),
    Call(Box<VolumeCall>),
    /// Run the `quiesce` commands of the allocation's tasks. It is answered by `observe_hook`.
    Hook(AllocationId, Hook),
    /// This action gets no answer.
    Event {
        allocation: Key,
        r#type: EventType,
        reason: &'static str,
        message: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    /// All of them together get this long.
    Before(Span),
    After,
}
