//! Talks to one CSI plugin instance.
//!
//! Holds the [`Connector`] and [`Plugin`] traits and their gRPC adapter. May touch UNIX sockets. Stays away from
//! cluster state and from retry policy: each call is made once, with its deadline on the wire.

mod controller;
mod grpc;
mod identity;
mod node;
mod socket;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
pub use socket::UnixConnector;

use crate::api::{
    CallError, ControllerCall, CsiAccessMode, DiskId, Fingerprint, MountFlags, PluginType, Reply, SecretData, Shape,
    Size, Span, Strings, Usage, VolumeMode,
};
use crate::proto::csi as wire;

pub type Result<T> = std::result::Result<T, CallError>;

#[async_trait]
pub trait Connector: Send + Sync {
    /// Sleeps until something accepts a connection at `socket`. Safe to cancel.
    async fn connect(&self, socket: &Path) -> Connection;
}

pub struct Connection {
    pub plugin: Arc<dyn Plugin>,
    /// Ends when the connection drops. Calls make progress only while it is polled.
    pub closed: BoxFuture<'static, ()>,
}

/// Every method returns by its timeout.
#[async_trait]
pub trait Plugin: Send + Sync {
    /// Whether the plugin is ready. One that says it is not is still starting.
    async fn probe(&self, timeout: Span) -> Result<bool>;

    /// Asks only the services of `role`. The storage node's id is empty if the plugin gives none.
    async fn fingerprint(&self, role: PluginType, timeout: Span) -> Result<Fingerprint>;

    async fn controller(&self, call: &ControllerCall) -> Result<Reply>;

    /// Only [`NodeRequest::Stats`] fills in what it returns.
    async fn node(&self, call: &NodeCall) -> Result<Stats>;
}

/// What a driver says of a mounted volume.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stats {
    pub usage: Option<Usage>,
    /// The driver's message, if it calls the volume abnormal.
    pub abnormal: Option<String>,
}

/// A call to a plugin's node service. Each request sends the fields that CSI gives it, and no others.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeCall {
    pub request: NodeRequest,
    pub disk: DiskId,
    /// Absent for a plugin without a stage step.
    pub staging: Option<PathBuf>,
    pub shape: Shape,
    pub mount_flags: MountFlags,
    /// The group that is to own the volume, for a driver that applies it by itself.
    pub mount_group: Option<u32>,
    pub secret: SecretData,
    pub context: Strings,
    pub publish_context: Strings,
    pub timeout: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodeRequest {
    Stage,
    Unstage,
    Publish { target: PathBuf, read_only: bool },
    Unpublish { target: PathBuf },
    Grow { path: PathBuf, capacity: Size },
    Stats { path: PathBuf },
}

#[async_trait]
impl Plugin for grpc::Channel {
    async fn probe(&self, timeout: Span) -> Result<bool> {
        identity::probe(self.with(timeout)).await
    }

    async fn fingerprint(&self, role: PluginType, timeout: Span) -> Result<Fingerprint> {
        identity::fingerprint(self.with(timeout), role).await
    }

    async fn controller(&self, call: &ControllerCall) -> Result<Reply> {
        controller::call(self.with(call.timeout).hiding(&call.secret, &call.mount_flags), call).await
    }

    async fn node(&self, call: &NodeCall) -> Result<Stats> {
        node::call(self.with(call.timeout).hiding(&call.secret, &call.mount_flags), call).await
    }
}

fn capability(shape: &Shape, mount_flags: &MountFlags, group: Option<u32>) -> wire::VolumeCapability {
    use wire::volume_capability::access_mode::Mode;
    use wire::volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume};
    let mode = match shape.access_mode {
        CsiAccessMode::SingleNodeWriter => Mode::SingleNodeWriter,
        CsiAccessMode::SingleNodeReaderOnly => Mode::SingleNodeReaderOnly,
        CsiAccessMode::MultiNodeReaderOnly => Mode::MultiNodeReaderOnly,
        CsiAccessMode::MultiNodeSingleWriter => Mode::MultiNodeSingleWriter,
        CsiAccessMode::MultiNodeMultiWriter => Mode::MultiNodeMultiWriter,
        CsiAccessMode::SingleNodeSingleWriter => Mode::SingleNodeSingleWriter,
        CsiAccessMode::SingleNodeMultiWriter => Mode::SingleNodeMultiWriter,
    };
    let access_type = match shape.mode {
        VolumeMode::Block => AccessType::Block(BlockVolume {}),
        VolumeMode::Filesystem => AccessType::Mount(MountVolume {
            fs_type: shape.fs_type.as_deref().unwrap_or_default().into(),
            mount_flags: mount_flags.iter().map(|flag| flag.expose().into()).collect(),
            volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
        }),
    };
    wire::VolumeCapability { access_type: Some(access_type), access_mode: Some(AccessMode { mode: mode.into() }) }
}

fn exposed(secret: &SecretData) -> Strings {
    secret.iter().map(|(key, value)| (key.clone(), value.expose().into())).collect()
}

fn at_least(capacity: Size) -> wire::CapacityRange {
    wire::CapacityRange { required_bytes: i64::try_from(capacity.bytes()).unwrap_or(i64::MAX), limit_bytes: 0 }
}

/// CSI's counts are signed, and a negative one means nothing.
fn count(number: i64) -> u64 {
    u64::try_from(number).unwrap_or(0)
}
