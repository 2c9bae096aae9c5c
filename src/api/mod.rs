//! The vocabulary that every role shares: kinds, typed values, validation, transactions and the link's messages.
//!
//! It uses serde, and stays away from I/O, tokio and protobuf types.

mod access;
mod allocation;
mod attachment;
mod call;
mod cluster;
mod condition;
mod deadline;
mod event;
mod feature;
mod job;
mod lenient;
pub mod limits;
mod message;
mod meta;
mod method;
mod naming;
mod node;
mod plugin;
mod quantity;
mod record;
mod schedule;
pub mod schema;
mod secret;
pub mod selector;
mod shared;
mod snapshot;
mod stand_in;
mod task;
mod time;
mod txn;
mod validate;
mod volume;

pub use access::*;
pub use allocation::*;
pub use attachment::*;
pub use call::*;
pub use cluster::*;
pub use condition::*;
pub use deadline::*;
pub use event::*;
pub use feature::{Controller, FEATURES_HEADER, Feature, Features, Need};
pub use job::*;
pub use message::*;
pub use meta::*;
pub use method::*;
pub use node::*;
pub use plugin::*;
pub use quantity::*;
pub use record::*;
pub use schedule::*;
pub use secret::*;
pub use shared::*;
pub use snapshot::*;
pub use task::*;
pub use time::*;
pub use txn::*;
pub use validate::*;
pub use volume::*;

pub const GROUP: &str = "berth.dev";
pub const API_VERSION: &str = "berth.dev/v1";
pub const DEFAULT_NAMESPACE: &str = "default";

/// A map of strings, as CSI's parameters and contexts are.
pub type Strings = std::collections::BTreeMap<String, String>;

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
    format!("{:032x}", digest(value)).chars().take(length).collect()
}
