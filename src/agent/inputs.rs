//! All that can reach the agent's loop.

use tokio::sync::{mpsc, oneshot};

use super::decide::{CallFailure, Findings, MountCheck, Target, TaskNews, TaskRef};
use crate::api::{AllocationId, AttachmentId, CallError, Down, Endpoint, Features, Hello, Key, Reply, Term, Up};
use crate::workload::{Drivers, TaskId};

pub(super) enum Input {
    Hello(oneshot::Sender<Hello>),
    Welcome {
        term: Term,
        features: Features,
        up: mpsc::Sender<Up>,
        verdict: oneshot::Sender<Result<(), String>>,
    },
    /// A message of the leader, and when it arrived.
    Down(Down, tokio::time::Instant),
    Unlinked,
    /// A leader has answered, and does not let the node in.
    Refused,
    /// The leader says that another machine is this node.
    StandDown,
    Task(TaskRef, TaskNews),
    PullProgress(AllocationId, String),
    Hook(AllocationId, Result<(), String>),
    VolumeCall(AttachmentId, Result<Findings, CallFailure>),
    ControllerCall(u64, Result<Reply, CallError>),
    MountsToCheck(oneshot::Sender<Vec<Target>>),
    MountsChecked(Vec<(Target, MountCheck)>),
    /// Why the data folder takes no writes, or `None` once it does again.
    DiskFault(Option<String>),
    Drivers(Drivers),
    /// The tasks that the runtime has.
    Listed(Vec<TaskId>),
    Lookup(Lookup),
    PeersUnmounted,
}

/// The name server asks where a job's allocations are.
pub(super) struct Lookup {
    pub job: Key,
    /// The answer may wait for the leader.
    pub may_wait: bool,
    pub reply: oneshot::Sender<Option<Vec<Endpoint>>>,
}

#[derive(Clone)]
pub(super) struct Inbox(pub mpsc::Sender<Input>);

impl Inbox {
    pub async fn tell(&self, input: Input) {
        // It fails only when the loop has ended, and then nobody needs the input.
        let _ = self.0.send(input).await;
    }

    /// Gives nothing if the loop has ended.
    pub async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Input) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.tell(question(reply)).await;
        answer.await.ok()
    }
}
