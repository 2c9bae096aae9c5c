//! The shape that all kinds share, and the list of kinds.

use std::fmt::Debug;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize};

use super::{
    API_VERSION, AllocationSpec, AllocationStatus, AttachmentSpec, AttachmentStatus, Attempts, BackupSpec,
    BackupStatus, ConditionType, Conditions, EpochSpec, EventSpec, FencePolicySpec, FencePolicyStatus, JobSpec,
    JobStatus, JobVersionSpec, Key, Metadata, Name, NodeSpec, NodeStatus, PluginSpec, PluginStatus, Ref,
    RepositorySpec, RepositoryStatus, SecretSpec, SecretStatus, Shared, SnapshotSpec, SnapshotStatus, Timestamp,
    TokenSpec, TransferSpec, TransferStatus, Uid, VolumeSpec, VolumeStatus, is_default, shown_by_name,
};

/// A kind's `spec`, which stands for the kind in generic code.
pub trait Spec: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: Kind;
    type Status: Status;
    /// How a record holds it: as it is, or [`Shared`] where many records have equal ones.
    type Held: From<Self> + Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync;

    fn wrap(record: Arc<Record<Self>>) -> Object;
    fn find_in(object: &Object) -> Option<&Arc<Record<Self>>>;
}

/// What every `status` has.
pub trait Status: Clone + Debug + Default + PartialEq + Serialize + DeserializeOwned + Send + Sync {
    fn conditions(&self) -> &Conditions;
    fn conditions_mut(&mut self) -> &mut Conditions;
    fn observed_generation(&self) -> u64;
    fn observe(&mut self, generation: u64);
}

/// Users write `spec`, and only Berth writes `status`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(bound = "")]
pub struct Record<S: Spec> {
    pub metadata: Metadata,
    pub spec: S::Held,
    #[serde(default)]
    pub status: S::Status,
}

impl<S: Spec> Record<S> {
    /// A record that has not been stored yet.
    pub fn new(key: &Key, spec: S) -> Self {
        let metadata = Metadata { name: key.name.clone(), namespace: key.namespace.clone(), ..Metadata::default() };
        Self { metadata, spec: spec.into(), status: S::Status::default() }
    }

    pub fn key(&self) -> Key {
        self.metadata.key()
    }

    pub fn name(&self) -> &Name {
        &self.metadata.name
    }

    pub fn uid(&self) -> Uid {
        self.metadata.uid
    }

    pub fn reference(&self) -> Ref {
        Ref::new(S::KIND, &self.key())
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.is_deleting()
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions().is_true(ConditionType::Ready)
    }
}

impl<S: Spec> Serialize for Record<S> {
    fn serialize<T: serde::Serializer>(&self, serializer: T) -> Result<T::Ok, T::Error> {
        let mut record = serializer.serialize_struct("Record", 5)?;
        record.serialize_field("apiVersion", API_VERSION)?;
        record.serialize_field("kind", &S::KIND)?;
        record.serialize_field("metadata", &self.metadata)?;
        record.serialize_field("spec", &self.spec)?;
        record.serialize_field("status", &self.status)?;
        record.end()
    }
}

impl<S: Spec> From<Record<S>> for Object {
    fn from(record: Record<S>) -> Self {
        S::wrap(Arc::new(record))
    }
}

/// The status of a kind that has nothing of its own to report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PlainStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub observed_generation: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
}

macro_rules! statuses {
    ($($status:ty),+) => {$(
        impl Status for $status {
            fn conditions(&self) -> &Conditions {
                &self.conditions
            }

            fn conditions_mut(&mut self) -> &mut Conditions {
                &mut self.conditions
            }

            fn observed_generation(&self) -> u64 {
                self.observed_generation
            }

            fn observe(&mut self, generation: u64) {
                self.observed_generation = generation;
            }
        }
    )+};
}

statuses!(
    SecretStatus,
    PlainStatus,
    JobStatus,
    AllocationStatus,
    PluginStatus,
    VolumeStatus,
    AttachmentStatus,
    SnapshotStatus,
    NodeStatus,
    TransferStatus,
    BackupStatus,
    RepositoryStatus,
    FencePolicyStatus
);

macro_rules! kinds {
    ($($kind:ident($spec:ty as $held:ty, $status:ty) $singular:literal $plural:literal namespaced: $namespaced:literal;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        pub enum Kind {
            $($kind),+
        }

        impl Kind {
            pub const ALL: &[Kind] = &[$(Kind::$kind),+];

            pub const fn singular(self) -> &'static str {
                match self { $(Self::$kind => $singular),+ }
            }

            pub const fn plural(self) -> &'static str {
                match self { $(Self::$kind => $plural),+ }
            }

            pub const fn is_namespaced(self) -> bool {
                match self { $(Self::$kind => $namespaced),+ }
            }
        }

        /// A record of any kind. Cloning it is cheap.
        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Object {
            $($kind(Arc<$kind>)),+
        }

        impl Object {
            /// Reads a record of a known kind. It checks types, not rules.
            pub fn deserialize_as<'de, D: serde::Deserializer<'de>>(kind: Kind, from: D) -> Result<Self, D::Error> {
                match kind { $(Kind::$kind => $kind::deserialize(from).map(Self::from)),+ }
            }

            pub fn kind(&self) -> Kind {
                match self { $(Self::$kind(_) => Kind::$kind),+ }
            }

            pub fn metadata(&self) -> &Metadata {
                match self { $(Self::$kind(record) => &record.metadata),+ }
            }

            /// Copies the record first if it is shared.
            pub fn metadata_mut(&mut self) -> &mut Metadata {
                match self { $(Self::$kind(record) => &mut Arc::make_mut(record).metadata),+ }
            }

            pub fn conditions(&self) -> &Conditions {
                match self { $(Self::$kind(record) => record.status.conditions()),+ }
            }

            pub fn observed_generation(&self) -> u64 {
                match self { $(Self::$kind(record) => record.status.observed_generation()),+ }
            }

            pub fn has_spec_of(&self, other: &Self) -> bool {
                match (self, other) {
                    $((Self::$kind(this), Self::$kind(other)) => this.spec == other.spec,)+
                    _ => false,
                }
            }

            /// Takes the status of `other`, which is of the same kind, or an empty one.
            pub fn take_status_of(&mut self, other: Option<&Self>) {
                match self {$(
                    Self::$kind(record) => {
                        let status = other.and_then(<$spec>::find_in).map(|other| other.status.clone());
                        Arc::make_mut(record).status = status.unwrap_or_default();
                    }
                )+}
            }
        }

        $(
            pub type $kind = Record<$spec>;

            impl Spec for $spec {
                const KIND: Kind = Kind::$kind;
                type Status = $status;
                type Held = $held;

                fn wrap(record: Arc<$kind>) -> Object {
                    Object::$kind(record)
                }

                fn find_in(object: &Object) -> Option<&Arc<$kind>> {
                    if let Object::$kind(record) = object { Some(record) } else { None }
                }
            }
        )+
    };
}

kinds! {
    Job(JobSpec as Self, JobStatus) "job" "jobs" namespaced: true;
    JobVersion(JobVersionSpec as Self, PlainStatus) "jobversion" "jobversions" namespaced: true;
    Allocation(AllocationSpec as Self, AllocationStatus) "allocation" "allocations" namespaced: true;
    Plugin(PluginSpec as Self, PluginStatus) "plugin" "plugins" namespaced: false;
    Volume(VolumeSpec as Shared<Self>, VolumeStatus) "volume" "volumes" namespaced: true;
    Attachment(AttachmentSpec as Self, AttachmentStatus) "attachment" "attachments" namespaced: true;
    Snapshot(SnapshotSpec as Self, SnapshotStatus) "snapshot" "snapshots" namespaced: true;
    Secret(SecretSpec as Self, SecretStatus) "secret" "secrets" namespaced: true;
    Node(NodeSpec as Self, NodeStatus) "node" "nodes" namespaced: false;
    Event(EventSpec as Self, PlainStatus) "event" "events" namespaced: true;
    Token(TokenSpec as Self, PlainStatus) "token" "tokens" namespaced: false;
    Epoch(EpochSpec as Self, PlainStatus) "epoch" "epochs" namespaced: false;
    Transfer(TransferSpec as Self, TransferStatus) "transfer" "transfers" namespaced: true;
    Backup(BackupSpec as Self, BackupStatus) "backup" "backups" namespaced: true;
    Repository(RepositorySpec as Self, RepositoryStatus) "repository" "repositories" namespaced: false;
    FencePolicy(FencePolicySpec as Self, FencePolicyStatus) "fencepolicy" "fencepolicies" namespaced: false;
}

shown_by_name!(Kind);

impl Kind {
    pub fn from_plural(plural: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.plural() == plural)
    }

    /// Whether records of this kind carry [`FINALIZER`] from their creation. A Job does not: it goes at once, so that
    /// its name is free again, and its Allocations wind down without it.
    pub fn needs_cleanup(self) -> bool {
        matches!(
            self,
            Self::Allocation
                | Self::Plugin
                | Self::Volume
                | Self::Attachment
                | Self::Snapshot
                | Self::Secret
                | Self::Node
                | Self::Transfer
                | Self::Backup
                | Self::Repository
        )
    }
}

impl Object {
    pub fn reference(&self) -> Ref {
        Ref::new(self.kind(), &self.metadata().key())
    }

    /// What the record remembers of its calls to a driver, if it is of a kind that makes any.
    pub fn attempts(&self) -> Option<&Attempts> {
        match self {
            Self::Volume(volume) => Some(&volume.status.call),
            Self::Attachment(attachment) => Some(&attachment.status.call),
            Self::Snapshot(snapshot) => Some(&snapshot.status.call),
            _ => None,
        }
    }

    /// Fills in what a record gets when it is first stored.
    pub fn stamp(&mut self, uid: Uid, now: Timestamp) {
        let kind = self.kind();
        self.metadata_mut().stamp(kind, uid, now);
    }
}
