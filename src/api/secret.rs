//! Secret, and the types that keep sensitive text out of logs.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

/// What reads show in a value's place. Writing it back keeps the value.
pub const REDACTED: &str = "<redacted>";

/// Credentials for plugins, registries and tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SecretSpec {
    /// Plain strings, not base64. Reads show `<redacted>` for each, and writing `<redacted>` keeps the value.
    pub data: SecretData,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct SecretStatus {
    #[serde(skip_serializing_if = "super::is_default")]
    pub observed_generation: u64,
    /// When `data` last changed, if it has since the Secret was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed_at: Option<super::Timestamp>,
    #[serde(skip_serializing_if = "super::is_default")]
    pub conditions: super::Conditions,
}

pub type SecretData = BTreeMap<String, Sensitive>;
/// Mount flags may hold passwords, so they are protected as secrets are.
pub type MountFlags = Vec<Sensitive>;

/// Text that cannot be printed, and is wiped when dropped. Serialising it does write it out.
#[derive(Clone, Default, JsonSchema)]
#[schemars(with = "String", inline)]
pub struct Sensitive(SecretString);

impl Sensitive {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into().into())
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PartialEq for Sensitive {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl fmt::Debug for Sensitive {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

impl Serialize for Sensitive {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

impl<'de> Deserialize<'de> for Sensitive {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own message would quote the value.
        String::deserialize(deserializer).map(Self::new).map_err(|_| serde::de::Error::custom("expected a string"))
    }
}
