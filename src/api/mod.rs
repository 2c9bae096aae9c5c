//! The vocabulary that every role shares: kinds, typed values, validation, transactions and the link's messages.
//!
//! It uses serde, and stays away from I/O, tokio and protobuf types.

mod access;
mod allocation;
mod attachment;
mod attempts;
mod backup;
mod call;
mod cluster;
mod condition;
mod consumption;
mod correction;
mod deadline;
mod disk;
mod event;
mod feature;
mod fence_policy;
mod fencing;
mod heartbeat;
mod id;
mod job;
mod lenient;
pub mod limits;
mod message;
mod meta;
mod method;
mod naming;
mod node;
mod pause;
mod plugin;
mod port;
mod quantity;
mod record;
mod repository;
mod retained;
mod schedule;
pub mod schema;
mod secret;
pub mod selector;
mod shared;
mod snapshot;
mod stand_in;

mod task;
mod time;
mod transfer;
mod txn;
mod ulimit;
mod validate;
pub mod variables;
mod volume;
mod work;

pub use access::{Access, AccessMode, CsiAccessMode, Limit};
pub use allocation::{
    AllocationPhase, AllocationSpec, AllocationStatus, TaskState, TaskStatus, TaskStatuses, VolumeUse,
};
pub use attachment::{AttachmentPhase, AttachmentSpec, AttachmentStatus, Claim, OwedUndo};
pub use attempts::{Attempts, LastCall, LastError, Retry};
pub use backup::{BackupMethod, BackupOrigin, BackupPhase, BackupSchedule, BackupSpec, BackupStatus, Keep};
pub use call::{CallError, Code, ControllerCall, Creation, Reply, Request, Shape, landing_window};
pub use cluster::{EpochSpec, Role, Term, TokenSpec};
pub use condition::{Condition, ConditionStatus, ConditionType, Conditions, Reason, Wait};
pub use consumption::{
    ClusterConsumption, Consumption, LastLog, LastLogs, MachineConsumption, Measurement, NodeConsumption,
    TaskConsumption,
};
#[cfg(test)]
pub use correction::uid_after_corrections;
pub use deadline::{Deadline, Timer};
pub use disk::DiskState;
pub use event::{EventSpec, EventType, MAY_REMAIN, PULLING};
pub use feature::{Controller, FEATURES_HEADER, Feature, Features, Need};
pub use fence_policy::{FencePolicySpec, FencePolicyStatus, Power, Watchdog, check_fence_option};
pub use fencing::{
    FenceNote, Fencer, OWN_FENCE_ANNOTATION, PowerOff, Promise, Renewal, SwitchAction, SwitchAnswer, SwitchCheck,
    SwitchOrder, WatchdogCheck, WatchdogOrder, whole_millis,
};
pub use heartbeat::Rhythm;
pub use id::{AllocationId, AttachmentId, DiskId, SnapshotId, StorageNodeId};
pub use job::{
    JobSpec, JobStatus, JobType, JobVersionSpec, Run, RunPhase, Spread, TEMPLATE_DIGEST_ANNOTATION, Tasks,
    UpdatePolicy, VolumeTemplate,
};
pub use message::{
    AllocationOrder, AllocationReport, Down, Endpoint, EndpointPort, HeldVolume, Hello, Orders, TunnelPurpose,
    TunnelRequest, UnreadableOrder, Up, VolumeOrder, VolumeReport,
};
pub use meta::{
    ABANDON_ANNOTATION, EXTRA_METADATA_ANNOTATION, FINALIZER, JOB_LABEL, Key, LAST_APPLIED, Labels, Metadata,
    NODE_LABEL, Name, OwnerReference, PREVIOUS_DISK_ANNOTATION, PROVIDER_ANNOTATION, Ref, Revision, SCHEDULE_LABEL,
    SHARED_FOLDER_ANNOTATION, SKIP_VALIDATION_ANNOTATION, TEMPLATE_LABEL, UNDELETE_ANNOTATION, Uid,
};
pub use method::{CsiMethod, Effect, Method, NodeMethod, Proof, Row};
pub use node::{Machine, NodePlugin, NodeSpec, NodeStatus, Standing};
pub use pause::{Pause, PauseReport, PauseShare, Quiesce};
pub use plugin::{
    Capability, Fingerprint, LaterCapability, OnNodeLoss, PluginHealth, PluginKnowledge, PluginSpec, PluginStatus,
    Pool, SNAPSHOT_COST_KEY, Service, SnapshotDefaults, StorageNode, Timeouts, Topology, VolumeDefaults, overlap,
    reaches,
};
pub use port::{HostPort, Port, Protocol};
pub use quantity::{Cpu, Size};
pub use record::{
    Allocation, Attachment, Backup, Epoch, Event, FencePolicy, Job, JobVersion, Kind, Node, Object, PlainStatus,
    Plugin, Record, Repository, Secret, Snapshot, Spec, Status, Token, Transfer, Volume,
};
pub use repository::{RecordsSchedule, RepositorySpec, RepositoryStatus, folder_of_url};
pub use retained::{RETAINED_LABEL, Retained};
pub use schedule::{Schedule, ScheduleError, next_occurrence};
pub use secret::{MountFlags, REDACTED, SecretData, SecretSpec, SecretStatus, Sensitive};
pub use shared::{Blank, Shared};
pub use snapshot::{SnapshotOrigin, SnapshotSpec, SnapshotStatus};
pub use ulimit::Ulimit;

pub use task::{
    Check, ConfigFile, CsiPlugin, Driver, EnvSource, HostMount, HttpCheck, Mount, Network, PluginType, PortRef,
    Propagation, PullPolicy, Resources, SecretKey, Task, plugin_of,
};
pub use time::{Span, Timestamp, backoff};
pub use transfer::{TransferPhase, TransferSource, TransferSpec, TransferStatus, TransferTarget, Turn};
pub use txn::{Change, Txn, Write};
pub use validate::{
    FORCE_DRAIN_ANNOTATION, FieldError, check_label, check_lowered_capacity, check_name, movable_volumes, parse,
    parse_with_status, validate, validate_template_update, validate_update, warnings, why_stranded,
};
pub use volume::{
    BackupTimes, CreateOn, LateDetach, Reclaim, SnapshotSchedule, Usage, VolumeMode, VolumeSource, VolumeSpec,
    VolumeStatus,
};

pub use work::{
    Assignment, BackupLabel, Borrowed, RepositoryAccess, StoredBackup, Upkeep, Upload, WORK_VARIABLE, WORKER_MOUNT,
    WORKER_TASK, Work, WorkReport, WorkerRole,
};

pub const GROUP: &str = "berth.dev";
pub const API_VERSION: &str = "berth.dev/v1";
pub const DEFAULT_NAMESPACE: &str = "default";

/// A map of strings, as CSI's parameters and contexts are.
pub type Strings = std::collections::BTreeMap<String, String>;

/// Stands in the schema for a field that only Berth writes and reads.
type Opaque = std::collections::BTreeMap<String, serde_json::Value>;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Gives a type with `Display` and `FromStr` the same spelling in JSON, YAML and the schema.
macro_rules! spelled_as_text {
    ($type:ty, $expecting:literal) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::api::Spelling($expecting, std::marker::PhantomData))
            }
        }

        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": "string", "format": stringify!($type).to_lowercase()})
            }
        }
    };
}
use spelled_as_text;

/// Reads text, and also a bare number, so that `cpu: 2` means what `cpu: "2"` does.
struct Spelling<T>(&'static str, std::marker::PhantomData<T>);

impl<T: std::str::FromStr<Err: std::fmt::Display>> serde::de::Visitor<'_> for Spelling<T> {
    type Value = T;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: serde::de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: serde::de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Prints an enum without fields as its variant's name, which is also its spelling in a manifest.
macro_rules! shown_by_name {
    ($($type:ty),+) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                std::fmt::Debug::fmt(self, f)
            }
        }
    )+};
}
use shown_by_name;

/// A hash of a value's JSON that is the same in every process and release.
pub fn digest(value: &impl serde::Serialize) -> u128 {
    // The types hashed here have string keys and no fallible field, so they always serialise.
    let json = serde_json::to_vec(value).unwrap_or_default();
    let hash = ring::digest::digest(&ring::digest::SHA256, &json);
    hash.as_ref().iter().take(16).fold(0, |sum, byte| sum << 8 | u128::from(*byte))
}

/// The first `length` hex digits of [`digest`].
pub fn short_digest(value: &impl serde::Serialize, length: usize) -> Name {
    hex::encode(digest(value).to_be_bytes())[..length.min(32)].into()
}

/// `stem-suffix`, with the stem cut short if the whole would be too long for a name.
pub fn fitted(stem: &str, suffix: &str) -> Name {
    let stem = stem.char_indices().nth(240usize.saturating_sub(suffix.len())).map_or(stem, |(end, _)| &stem[..end]);
    smol_str::format_smolstr!("{}-{suffix}", stem.trim_end_matches(['-', '.']))
}
