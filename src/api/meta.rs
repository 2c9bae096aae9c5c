//! What identifies a record.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{API_VERSION, Kind, Shared, Strings, Timestamp, is_default};

/// A short string that is cheap to clone.
pub type Name = smol_str::SmolStr;
pub type Labels = BTreeMap<Name, Name>;
/// The store's revision: it rises with every transaction.
pub type Revision = u64;

/// The finalizer that keeps a record until Berth has undone the record's effects. Only Berth adds or removes it.
pub const FINALIZER: &str = "berth.dev/cleanup";
/// Set to `true` on a Volume or Snapshot that is being deleted: give up on the calls that are owed.
pub const ABANDON_ANNOTATION: &str = "berth.dev/abandon";
/// Set to `true` on a Volume that is being deleted: take the deletion back. The annotation itself is not stored.
pub const UNDELETE_ANNOTATION: &str = "berth.dev/undelete";
/// Set to `true` on a Volume that adopts a disk: do not ask the driver to confirm the disk.
pub const SKIP_VALIDATION_ANNOTATION: &str = "berth.dev/skip-validation";
/// Set to `true` on a Plugin: send each new volume's names as Kubernetes' `--extra-create-metadata` does.
pub const EXTRA_METADATA_ANNOTATION: &str = "berth.dev/extra-create-metadata";
/// Set on a Plugin to the driver's new name, when the same driver with the same disks has been renamed.
pub const PROVIDER_ANNOTATION: &str = "berth.dev/provider";
/// Set by Berth on a Volume whose folder holds the retained data of another Volume. Berth does not delete the disk of
/// such a Volume.
pub const SHARED_FOLDER_ANNOTATION: &str = "berth.dev/shares-folder-with";
/// Set by Berth on the Volume that keeps the old disk after a Transfer: the Volume that had the disk.
pub const PREVIOUS_DISK_ANNOTATION: &str = "berth.dev/previous-disk-of";
/// The manifest as it was last applied, under kubectl's name, so that `berth apply` and `kubectl apply` can alternate.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// On every Node: its name, so that a `nodeSelector` can choose one node.
pub const NODE_LABEL: &str = "berth.dev/node";
/// On Allocations and template Volumes: the job's name.
pub const JOB_LABEL: &str = "berth.dev/job";
/// On template Volumes: the template's name.
pub const TEMPLATE_LABEL: &str = "berth.dev/template";
/// On scheduled Snapshots and Backups: the uid of the Volume whose schedule took them.
pub const SCHEDULE_LABEL: &str = "berth.dev/schedule";

/// Distinguishes a record from every other that had or will have its name. Spelled as a UUID.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uid(Uuid);

impl Uid {
    pub fn from_random(bits: u128) -> Self {
        Self(uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid())
    }

    pub fn bits(self) -> u128 {
        self.0.as_u128()
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.hyphenated().fmt(f)
    }
}

impl fmt::Debug for Uid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Uid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Uuid::try_parse(text).map(Self).map_err(|_| format!("{text:?} is not a uid"))
    }
}

super::spelled_as_text!(Uid, "a uid");

/// A record's name within its kind. The namespace is empty for cluster-wide kinds.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: Name,
    pub name: Name,
}

impl Key {
    pub fn new(namespace: impl Into<Name>, name: impl Into<Name>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    /// The key of a cluster-wide record.
    pub fn global(name: impl Into<Name>) -> Self {
        Self { namespace: Name::default(), name: name.into() }
    }

    /// The record called `name` in the same namespace.
    pub fn sibling(&self, name: &Name) -> Self {
        Self { namespace: self.namespace.clone(), name: name.clone() }
    }

    /// Reads `name`, in this key's namespace, or `namespace/name`.
    pub fn resolve(&self, reference: &Name) -> Self {
        reference
            .split_once('/')
            .map_or_else(|| self.sibling(reference), |(namespace, name)| Self::new(namespace, name))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

impl FromStr for Key {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self::default().resolve(&text.into()))
    }
}

super::spelled_as_text!(Key, "a name, or namespace/name");

/// Names a record of any kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Ref {
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: Name,
    pub name: Name,
}

impl Ref {
    pub fn new(kind: Kind, key: &Key) -> Self {
        Self { kind, namespace: key.namespace.clone(), name: key.name.clone() }
    }

    pub fn key(&self) -> Key {
        Key { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

/// As commands spell it: `volume/data`.
impl fmt::Display for Ref {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.kind.singular(), self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Metadata {
    /// Unique among the records of this kind in the namespace.
    pub name: Name,
    /// `default` if none is given. Nodes and Plugins have none.
    #[serde(skip_serializing_if = "is_default")]
    pub namespace: Name,
    /// Set by Berth. A record that is deleted and made again gets another.
    #[serde(skip_serializing_if = "is_default")]
    pub uid: Uid,
    /// Set by Berth. A write that carries it fails if the record has changed since.
    #[serde(skip_serializing_if = "is_default", with = "revision_as_text")]
    #[schemars(with = "String")]
    pub resource_version: Revision,
    /// Set by Berth. It rises with each change to `spec`.
    #[serde(skip_serializing_if = "is_default")]
    pub generation: u64,
    /// Set by Berth.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_timestamp: Option<Timestamp>,
    /// Set by Berth when deletion is asked for. The record goes once it has no finalizers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_timestamp: Option<Timestamp>,
    /// For selectors.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: Shared<Labels>,
    /// Free-form notes.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: Shared<Strings>,
    /// Each holds up deletion until it is removed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub finalizers: Shared<Vec<Name>>,
    /// The record is deleted once all of these are gone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub owner_references: Shared<Vec<OwnerReference>>,
}

impl Metadata {
    pub fn key(&self) -> Key {
        Key { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    /// Fills in what a record gets when it is first stored.
    pub fn stamp(&mut self, kind: Kind, uid: Uid, now: Timestamp) {
        self.uid = uid;
        self.generation = 1;
        self.resource_version = 0;
        self.creation_timestamp = Some(now);
        self.deletion_timestamp = None;
        let others = self.finalizers.iter().filter(|finalizer| *finalizer != FINALIZER).cloned();
        self.finalizers = others.chain(kind.needs_cleanup().then(|| Name::new_static(FINALIZER))).collect();
    }

    /// Shares the memory of whatever this has in common with `other`.
    pub fn share_with(&mut self, other: &Self) {
        self.labels.share_with(&other.labels);
        self.annotations.share_with(&other.annotations);
        self.finalizers.share_with(&other.finalizers);
        self.owner_references.share_with(&other.owner_references);
    }

    pub fn is_abandoned(&self) -> bool {
        self.annotations.get(ABANDON_ANNOTATION).is_some_and(|value| value == "true")
    }

    pub fn is_owned_by(&self, uid: Uid) -> bool {
        self.owner_references.iter().any(|owner| owner.uid == uid)
    }
}

/// A record in the same namespace, or a cluster-wide one, that owns this record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: Name,
    pub kind: Kind,
    pub name: Name,
    pub uid: Uid,
}

impl OwnerReference {
    pub fn new(kind: Kind, owner: &Metadata) -> Self {
        Self { api_version: Name::new_static(API_VERSION), kind, name: owner.name.clone(), uid: owner.uid }
    }

    /// Where the owner of a record in `namespace` is found.
    pub fn target(&self, namespace: &Name) -> Ref {
        let namespace = if self.kind.is_namespaced() { namespace.clone() } else { Name::default() };
        Ref { kind: self.kind, namespace, name: self.name.clone() }
    }
}

mod revision_as_text {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(revision: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(revision)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        match super::Name::deserialize(deserializer)?.as_str() {
            "" => Ok(0),
            text => text.parse().map_err(|_| D::Error::custom(format!("{text:?} is not a resource version"))),
        }
    }
}
