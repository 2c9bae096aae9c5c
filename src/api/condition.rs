//! Conditions: what is true of a record, and if it is not, what it waits for.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Ref, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum ConditionType {
    /// The record is as its `spec` asks. Every kind has it.
    Ready,
    /// Node: it is draining, and nothing is left on it.
    Drained,
    /// Job: every allocation runs the current version.
    Updated,
    /// Batch Job: the latest run has succeeded.
    Complete,
    /// Volume: it has the size asked for. Present only while it does not.
    Resized,
    /// Volume: the storage has it attached only where Berth does. Present only while it does not.
    InSync,
    /// Node: only one agent presents the node's key. Present only while a second agent does too.
    Unique,
    /// Attachment: its mounts pass the agent's own checks. Present only while one does not.
    Mounted,
    /// Volume and Attachment: the driver measures the volume, and finds nothing wrong. Present only while that is not
    /// so.
    Healthy,
    /// Volume and Batch Job: its schedule is being kept. Present only while it is not.
    OnSchedule,
    /// Job: no volume that it uses is being deleted. Present only while one is.
    VolumesKept,
    /// Volume: its disk has the `mutableParameters` asked for. Present only while it does not.
    Modified,
    /// Volume: its scheduled backups succeed, and so do their verifications. Present only while that is not so.
    BackedUp,
    /// Snapshot and Backup: the tasks that have `quiesce` were paused for it. Present only if they were not.
    Consistent,
    /// Node: its FencePolicy could fence it. Present only while a switch or a watchdog is found wanting.
    Fenceable,
    /// Job: with `startOffline`, each of its allocations can start without a leader. Present only while one cannot.
    StartsOffline,
}

impl ConditionType {
    pub const ALL: [Self; 16] = [
        Self::Ready,
        Self::Drained,
        Self::Updated,
        Self::Complete,
        Self::Resized,
        Self::InSync,
        Self::Unique,
        Self::Mounted,
        Self::Healthy,
        Self::OnSchedule,
        Self::VolumesKept,
        Self::Modified,
        Self::BackedUp,
        Self::Consistent,
        Self::Fenceable,
        Self::StartsOffline,
    ];

    /// Whether a record lists this condition only while it is false, so that a missing one counts as true.
    pub fn is_implied(self) -> bool {
        !matches!(self, Self::Ready | Self::Drained | Self::Updated | Self::Complete)
    }

    /// Whether release 1 can read this type. Other types are stored and sent in a field that release 1 ignores.
    pub fn is_of_release_1(self) -> bool {
        matches!(self, Self::Ready | Self::Drained | Self::Updated | Self::Complete | Self::Resized | Self::InSync)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
}

/// Defines [`Reason`]. The reasons before `@later` are those of release 1, and that list never changes. Each later
/// reason names its stand-in: the reason of release 1 that is stored and sent in its place.
macro_rules! reasons {
    (
        $($(#[doc = $doc:literal])+ $reason:ident,)+
        @later
        $($(#[doc = $later_doc:literal])+ $later:ident => $stand_in:ident,)+
    ) => {
        /// Why a condition is what it is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Reason {
            $($(#[doc = $doc])+ $reason,)+
            $($(#[doc = $later_doc])+ $later,)+
            /// The reason comes from a newer release than this one. The message says what it is.
            #[serde(other)]
            Unrecognized,
        }

        impl Reason {
            pub const ALL: &[Reason] = &[$(Reason::$reason,)+ $(Reason::$later,)+ Reason::Unrecognized];

            /// The variant's documentation, for the manual.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$reason => concat!($($doc),+).trim_ascii(),)+
                    $(Self::$later => concat!($($later_doc),+).trim_ascii(),)+
                    Self::Unrecognized => "The reason comes from a newer release than this one.",
                }
            }

            /// The reason that release 1 is given in place of this one.
            pub const fn stand_in(self) -> Self {
                match self {
                    $(Self::$reason => Self::$reason,)+
                    $(Self::$later => Self::$stand_in,)+
                    Self::Unrecognized => Self::WaitingForAgent,
                }
            }
        }

        const _: () = {
            let of_release_1 = [$(Reason::$reason),+].len();
            assert!(of_release_1 == 52, "a new reason goes after `@later`, with a stand-in");
            $(assert!((Reason::$stand_in as usize) < of_release_1, "a stand-in must be a reason of release 1");)+
        };
    };
}

reasons! {
    /// Nothing is waited for.
    AsWanted,
    /// A backup was restored, and some node has neither reported nor been fenced.
    Recovering,
    /// Deletion waits for records that still need this one.
    StillNeeded,
    /// No node can take an allocation of the job.
    Unplaceable,
    /// An allocation of the job is not ready.
    AllocationNotReady,
    /// Allocations of an older version are being replaced.
    RollingOut,
    /// An allocation of the new version is failing, so the older ones are left running.
    RolloutStalled,
    /// A volume template would use a name that another job's template has.
    VolumeNameTaken,
    /// A plugin's job mounts one of that plugin's own volumes.
    OwnPluginVolume,
    /// A run of a Batch job is under way.
    RunInProgress,
    /// A run of a Batch job has used up its retries, or was stopped at its deadline.
    RunFailed,
    /// A Batch job waits for its schedule.
    NotRunYet,
    /// The node's agent has not reported on this yet.
    WaitingForAgent,
    /// A Volume that is named does not exist.
    VolumeMissing,
    /// A Volume that is needed is not ready.
    VolumeNotReady,
    /// The volume's access mode admits no further allocation.
    VolumeInUse,
    /// The volume is not yet attached to the node.
    WaitingForAttachment,
    /// The node's plugin is mounting or unmounting a volume.
    Mounting,
    /// The node's plugin failed to mount or unmount a volume.
    MountFailed,
    /// The node has no healthy instance of the volume's plugin.
    NodePluginUnavailable,
    /// The allocation or plugin instance that this one replaces has not exited.
    WaitingForPredecessor,
    /// An image is being pulled.
    PullingImage,
    /// An image could not be pulled.
    ImagePullFailed,
    /// A Secret, or a key in it, does not exist.
    SecretMissing,
    /// Tasks are starting, or an init task is still running.
    Starting,
    /// A task could not be started.
    StartFailed,
    /// A task has exited, and starts again after a back-off.
    CrashLoop,
    /// A task's readiness check does not pass.
    CheckFailing,
    /// The allocation has run to its end.
    Finished,
    /// The allocation's tasks have been told to stop.
    Stopping,
    /// A plugin instance was told to stop, and keeps running while an unmount, detach or deletion still needs it.
    Retiring,
    /// No Job runs the plugin.
    PluginMissing,
    /// A plugin instance has not answered yet.
    PluginStarting,
    /// A plugin instance does not answer, or says that it is unhealthy.
    PluginUnhealthy,
    /// The plugin has no healthy controller instance that can make the call.
    NoController,
    /// The disk is created when the first allocation that mounts it is placed.
    WaitingForFirstUse,
    /// The snapshot or volume to copy from is missing or not ready.
    SourceNotReady,
    /// Another record already holds this disk or snapshot.
    DiskTaken,
    /// A call to the plugin is under way.
    CallInProgress,
    /// A call to the plugin failed, and is repeated after a back-off.
    CallFailed,
    /// The plugin refused the request as it stands, or lacks the capability.
    Refused,
    /// An earlier call got no answer and may still take effect, so the step that it could interfere with waits.
    Settling,
    /// The node has not confirmed that the volume is unmounted.
    WaitingForUnmount,
    /// The plugin grows a volume only while it is attached nowhere.
    GrowsOffline,
    /// The disk has grown, and its file system grows on the node that next mounts it.
    GrowsOnNode,
    /// The snapshot is taken, but the storage is still processing it.
    SnapshotPending,
    /// The storage has the disk attached to a node that Berth did not attach it to.
    UnknownAttachment,
    /// No agent has joined under this name.
    NeverJoined,
    /// The node has been silent for longer than the node timeout.
    NodeLost,
    /// Most nodes fell silent at once, so Berth suspects its own network and moves nothing.
    MassSilence,
    /// The machine is taken to be off, on the word of an operator, a power switch or a watchdog.
    Fenced,
    /// Allocations or volumes are still on the draining node.
    Draining,

    // A leader of release 1 sees only the stand-in, so choose one that makes it do the right thing. It moves work on
    // `NodeLost` and `Fenced`, moves nothing on `MassSilence`, and stalls a rollout on any reason that `is_failure`.
    @later
    /// The node is fenced, but its agent is heard, so nothing is moved off it until the agent has stopped its tasks.
    FencedButHeard => Fenced,
    /// A second agent has shown this node's key, from a copy of its data folder, and was refused.
    ClonedAgent => Refused,
    /// The agent cannot read its record of a task, so the task may still run and is not started again.
    TaskRecordUnreadable => StartFailed,
    /// The agent cannot read its order, which comes from a newer release.
    OrderUnreadable => StartFailed,
    /// An agent or controller of an older release lacks a feature that is needed.
    PeerTooOld => Refused,
    /// A driver has reported an identity that differs from the one Berth knew, or that another instance has.
    IdentityMismatch => PluginUnhealthy,
    /// The disk may share its folder with other volumes, so deleting it could delete their data.
    SharedFolder => StillNeeded,
    /// The node's agent is heard, but cannot do its work, as when its disk is full or its machine is shutting down.
    AgentFailing => WaitingForAgent,
    /// No node that is in service can reach the disk or snapshot.
    Unreachable => NodePluginUnavailable,
    /// The disk was made outside the topology that the volume asks for.
    WrongPlace => Refused,
    /// The volume's mount answers with an error, and is mounted afresh.
    MountDead => MountFailed,
    /// The volume's mount does not answer.
    MountHung => MountFailed,
    /// The volume's mount was writable and has turned read-only, as a file system does after an error.
    MountReadOnly => MountFailed,
    /// A task was killed and has not exited, because it waits in the kernel.
    TaskBlocked => Stopping,
    /// The driver says that something is wrong with the volume. Berth shows this and does not act on it.
    DriverWarns => CallFailed,
    /// The driver does not measure the volume, so its usage is out of date.
    StatsFailing => CallFailed,
    /// A scheduled snapshot has failed, or was not ready by the next scheduled time.
    SnapshotsOverdue => SnapshotPending,
    /// A scheduled run was skipped, because the run before it has not ended.
    RunsSkipped => RunInProgress,
    /// A volume that the job uses is deleted as soon as its copy stops.
    VolumeBeingDeleted => StillNeeded,
    /// Replacing a plugin instance restarts the tasks that use it, and their job cannot spare them yet.
    WaitingForConsumers => RollingOut,
    /// A worker is copying, uploading or restoring data, or its temporary volumes are being made or removed.
    Working => CallInProgress,
    /// A Transfer holds back the volume's users until it has switched disks, or waits for its turn to do so.
    Transferring => VolumeNotReady,
    /// The Repository does not exist, has not been opened yet, or is being listed or pruned.
    RepositoryNotReady => SourceNotReady,
    /// restic cannot reach the repository, may not enter it, or finds none there.
    RepositoryUnreachable => CallFailed,
    /// Another program, or a worker on a lost node, has locked the repository.
    RepositoryLocked => CallFailed,
    /// The Secret has no password that opens the repository.
    WrongPassword => Refused,
    /// restic or rsync is not installed where it is needed.
    ProgramMissing => StartFailed,
    /// The new disk or the repository has too little space for the data.
    NoSpace => Refused,
    /// The backup is missing from its repository, or its data is not what was stored.
    BackupDamaged => Refused,
    /// A worker has failed for a cause that its message gives.
    WorkFailed => CallFailed,
    /// A scheduled backup was still being taken at the next scheduled time.
    BackupsOverdue => SnapshotPending,
    /// Tasks are running their `quiesce` commands around the snapshot.
    Pausing => CallInProgress,
    /// A task's `quiesce.before` has failed, or its pause ended before the snapshot was taken.
    NotPaused => CallFailed,
    /// The fence agent cannot be run for the node, or it fails, so the node could not be switched off.
    SwitchFailed => CallFailed,
    /// The switch read off while the node was running, so Berth does not believe it.
    SwitchReadsOff => Refused,
    /// The node's watchdog device is missing or cannot be used.
    WatchdogUnusable => Refused,
    /// The FencePolicy is used for no node.
    NoNodes => Unplaceable,
    /// The FencePolicy is disarmed, so a lost node waits for a person.
    Disarmed => Refused,
    /// The node could not renew its watchdog's lease, so it has stopped the tasks that may now run elsewhere.
    LeaseLapsed => WaitingForAgent,
    /// A volume could be used on another node, so the allocation does not start without a leader.
    VolumeNotLocal => Refused,
}

impl Reason {
    /// Whether this is no wait at all, or one that ends by itself in moments. A record that waits for another does not
    /// quote the message of such a reason.
    pub fn is_short_lived(self) -> bool {
        matches!(
            self,
            Self::AsWanted
                | Self::WaitingForAgent
                | Self::CallInProgress
                | Self::Mounting
                | Self::Starting
                | Self::Stopping
                | Self::Pausing
        )
    }

    /// Whether a worker has ended for this cause.
    pub fn is_failure_of_work(self) -> bool {
        self.is_about_repository()
            || matches!(self, Self::ProgramMissing | Self::NoSpace | Self::BackupDamaged | Self::WorkFailed)
    }

    pub fn is_about_repository(self) -> bool {
        matches!(self, Self::RepositoryUnreachable | Self::RepositoryLocked | Self::WrongPassword)
    }

    /// Whether something was tried and failed.
    pub fn is_failure(self) -> bool {
        matches!(
            self.stand_in(),
            Self::ImagePullFailed | Self::SecretMissing | Self::StartFailed | Self::CrashLoop | Self::MountFailed
        )
    }
}

super::shown_by_name!(Reason, ConditionType, ConditionStatus);

/// Something that is not yet so, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub reason: Reason,
    pub message: String,
    /// The record whose own conditions say more.
    pub waiting_for: Option<Box<Ref>>,
    pub retry_at: Option<Timestamp>,
}

impl Wait {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), waiting_for: None, retry_at: None }
    }

    pub fn on(self, record: Ref) -> Self {
        Self { waiting_for: Some(Box::new(record)), ..self }
    }

    pub fn until(self, retry_at: Timestamp) -> Self {
        Self { retry_at: Some(retry_at), ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub r#type: ConditionType,
    pub status: ConditionStatus,
    /// One word for the cause. The manual's troubleshooting page lists them.
    #[schemars(with = "String")]
    pub reason: Reason,
    #[serde(default)]
    pub message: Box<str>,
    /// When `status` last changed.
    pub last_transition_time: Timestamp,
    /// The record that is waited for. `berth why` follows these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<Box<Ref>>,
    /// When Berth next tries by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_at: Option<Timestamp>,
}

// `stand_in.rs` implements the serialization of `Conditions` and of `Wait`.
#[derive(Clone, Debug, Default, PartialEq, JsonSchema)]
#[schemars(transparent)]
pub struct Conditions(pub(super) Vec<Condition>);

impl Conditions {
    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    pub fn get(&self, r#type: ConditionType) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == r#type)
    }

    pub fn is_true(&self, r#type: ConditionType) -> bool {
        self.get(r#type).is_some_and(|condition| condition.status == ConditionStatus::True)
    }

    /// The reason of the `Ready` condition.
    pub fn reason(&self) -> Option<Reason> {
        self.get(ConditionType::Ready).map(|condition| condition.reason)
    }

    /// What [`Self::set`] was last given.
    pub fn verdict(&self, r#type: ConditionType) -> Result<(), Wait> {
        match self.get(r#type).cloned() {
            Some(Condition { status: ConditionStatus::True, .. }) => Ok(()),
            Some(Condition { reason, message, waiting_for, retry_at, .. }) => {
                Err(Wait { reason, message: message.into(), waiting_for, retry_at })
            }
            None => Err(Wait::new(Reason::WaitingForAgent, "nothing has been reported yet")),
        }
    }

    /// The wait of a condition that is present and false.
    pub fn unmet(&self, r#type: ConditionType) -> Option<Wait> {
        self.get(r#type).and_then(|_| self.verdict(r#type).err())
    }

    /// Sets the condition to true for `Ok`, and to false with the wait's reason for `Err`. The transition time changes
    /// only when the status does.
    pub fn set(&mut self, r#type: ConditionType, verdict: Result<(), Wait>, now: Timestamp) {
        let status = if verdict.is_ok() { ConditionStatus::True } else { ConditionStatus::False };
        let Wait { reason, message, waiting_for, retry_at } = verdict.err().unwrap_or(Wait::new(Reason::AsWanted, ""));
        let last_transition_time =
            self.get(r#type).filter(|old| old.status == status).map_or(now, |old| old.last_transition_time);
        let message = message.into();
        self.remove(r#type);
        self.0.reserve_exact(1);
        self.0.push(Condition { r#type, status, reason, message, last_transition_time, waiting_for, retry_at });
        self.0.sort_by_key(|condition| condition.r#type);
    }

    /// As [`Self::set`], but `Ok` removes the condition. It is for conditions that are shown only while something is
    /// wrong.
    pub fn set_if_waiting(&mut self, r#type: ConditionType, verdict: Result<(), Wait>, now: Timestamp) {
        if verdict.is_ok() { self.remove(r#type) } else { self.set(r#type, verdict, now) }
    }

    pub fn remove(&mut self, r#type: ConditionType) {
        self.0.retain(|condition| condition.r#type != r#type);
    }
}
