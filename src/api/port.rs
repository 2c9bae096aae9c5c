//! The ports that a task publishes on its node.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Name, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Port {
    /// What checks, SRV records and discovery call it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Name,
    /// Where the task listens. With `hostPort: auto` it may be left out, and the task must then listen on the port in
    /// its variable `BERTH_PORT_NAME`.
    #[serde(default)]
    pub port: u16,
    /// The port on the node, or `auto` for a free one. It can differ from `port` only on the Bridge network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_port: Option<HostPort>,
    /// Bridge network only: the address on which it is published, such as `127.0.0.1`. The default is the node's.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "hostIP")]
    pub host_ip: Option<IpAddr>,
    /// The default is `TCP`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub protocol: Protocol,
}

impl Port {
    /// Absent while it is yet to be chosen, which in an Allocation it never is.
    pub fn on_node(&self) -> Option<u16> {
        match self.host_port {
            None => Some(self.port),
            Some(HostPort::Fixed(number)) => Some(number),
            Some(HostPort::Auto) => None,
        }
    }

    /// Whether it is published on a node's own address.
    pub fn is_on(&self, address: &str) -> bool {
        self.host_ip.is_none_or(|ip| ip.is_unspecified() || address.parse() == Ok(ip))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostPort {
    Fixed(u16),
    Auto,
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(number) => number.fmt(f),
            Self::Auto => f.write_str("auto"),
        }
    }
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |_| format!("{text:?} is neither `auto` nor a number from 1 to 65535");
        if text == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::Fixed).map_err(wrong) }
    }
}

/// A fixed port stays a number, which release 1 reads and has put in the digests of jobs' versions.
impl Serialize for HostPort {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Fixed(number) => number.serialize(serializer),
            Self::Auto => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for HostPort {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(super::Spelling("a port's number, or `auto`", std::marker::PhantomData))
    }
}

impl JsonSchema for HostPort {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "HostPort".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "string", "format": "hostport"})
    }
}
