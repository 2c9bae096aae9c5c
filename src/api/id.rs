//! Ids that must not be mixed up. Each is stored and sent as the plain string that it wraps.

use std::fmt;
use std::ops::Deref;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Name, Uid};

macro_rules! id {
    ($(#[$attribute:meta])* $id:ident($inner:ty)) => {
        $(#[$attribute])*
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $id($inner);

        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }

        impl fmt::Debug for $id {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }

        impl JsonSchema for $id {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                <$inner>::schema_name()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                <$inner>::json_schema(generator)
            }
        }
    };
}

/// An id that a driver has chosen, and that means nothing to Berth.
macro_rules! storage_id {
    ($(#[$attribute:meta])* $id:ident) => {
        id!($(#[$attribute])* $id(Name));

        impl $id {
            pub fn new(id: impl Into<Name>) -> Self {
                Self(id.into())
            }

            pub fn as_name(&self) -> &Name {
                &self.0
            }
        }

        impl AsRef<str> for $id {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl Deref for $id {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }
    };
}

/// The uid of a record of one kind.
macro_rules! record_id {
    ($(#[$attribute:meta])* $id:ident) => {
        id!($(#[$attribute])* #[derive(Copy)] $id(Uid));

        impl $id {
            pub const fn new(uid: Uid) -> Self {
                Self(uid)
            }

            pub fn uid(self) -> Uid {
                self.0
            }
        }
    };
}

storage_id! {
    /// A disk, as its driver knows it: CSI's `volume_id`.
    DiskId
}

storage_id! {
    /// A snapshot, as its driver knows it: CSI's `snapshot_id`.
    SnapshotId
}

storage_id! {
    /// A node, as a driver knows it: CSI's `node_id`. It need not be the Node's name.
    StorageNodeId
}

record_id! {
    /// The uid of an Allocation.
    AllocationId
}

record_id! {
    /// The uid of an Attachment.
    AttachmentId
}
