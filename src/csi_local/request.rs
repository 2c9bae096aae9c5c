//! Checks the fields that several requests share.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use tonic::Status;

use super::error::Result;
use super::host::mount::Flags;
use super::pool::Backing;
use crate::proto::csi::volume_capability::AccessType;
use crate::proto::csi::volume_capability::access_mode::Mode;
use crate::proto::csi::{CapacityRange, VolumeCapability};

pub fn required<'a>(field: &str, value: &'a str) -> Result<&'a str> {
    if value.is_empty() { Err(missing(field)) } else { Ok(value) }
}

pub fn missing(field: &str) -> Status {
    Status::invalid_argument(format!("{field} is required"))
}

pub fn absolute<'a>(field: &str, value: &'a str) -> Result<&'a Path> {
    let path = Path::new(required(field, value)?);
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(Status::invalid_argument(format!("{field} must be absolute and free of \"..\"")));
    }
    // With a trailing slash, the kernel would follow a link where it was told not to.
    Ok(Path::new(value.trim_end_matches('/')))
}

/// Refuses parameters other than `known`, so that a misspelt one is not silently ignored.
pub fn only_parameters(parameters: &BTreeMap<String, String>, known: &[&str]) -> Result<()> {
    // Kubernetes' sidecars add their own under this prefix.
    match parameters.keys().find(|key| !known.contains(&key.as_str()) && !key.starts_with("csi.storage.k8s.io/")) {
        Some(key) => Err(Status::invalid_argument(format!("parameters: {key:?} is unknown; known are {known:?}"))),
        None => Ok(()),
    }
}

/// One way of using a volume.
pub struct Access {
    pub mode: Mode,
    pub block: bool,
    pub flags: Flags,
}

impl Access {
    pub fn parse(capability: Option<&VolumeCapability>) -> Result<Access> {
        let capability = capability.ok_or_else(|| missing("volume_capability"))?;
        let mode = capability.access_mode.map(|access| access.mode()).filter(|mode| *mode != Mode::Unknown);
        let mode = mode.ok_or_else(|| missing("access_mode"))?;
        match capability.access_type.as_ref().ok_or_else(|| missing("access_type"))? {
            AccessType::Block(_) => Ok(Access { mode, block: true, flags: Flags::parse(&[]) }),
            AccessType::Mount(mount) if matches!(mount.fs_type.as_str(), "" | "ext4") => {
                Ok(Access { mode, block: false, flags: Flags::parse(&mount.mount_flags) })
            }
            AccessType::Mount(mount) => {
                Err(Status::invalid_argument(format!("fs_type {:?} is not supported; only ext4 is", mount.fs_type)))
            }
        }
    }

    pub fn multi_node(&self) -> bool {
        matches!(self.mode, Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter)
    }

    pub fn read_only(&self) -> bool {
        matches!(self.mode, Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly) || self.flags.read_only()
    }

    pub fn allows_several_targets(&self) -> bool {
        self.multi_node() || self.mode == Mode::SingleNodeMultiWriter
    }

    /// Whether a volume kept as `backing` can be used this way, and if not, why.
    pub fn fits(&self, backing: Backing, per_node: bool) -> Result<(), &'static str> {
        match (self.block, backing) {
            (true, Backing::Folder | Backing::Ext4 { .. }) => Err("a file system volume cannot be used in Block mode"),
            (false, Backing::Raw) => Err("a Block volume cannot be mounted as a file system"),
            _ if self.multi_node() && per_node => Err("a --per-node pool serves only single-node access modes"),
            _ if self.multi_node() && backing != Backing::Folder => {
                Err("a disk image is safe on only one node at a time; multi-node access modes need `backing: folder`")
            }
            (_, Backing::Folder) if self.flags.needs_own_file_system() => {
                Err("a folder takes only the mount flags ro, nosuid, nodev, noexec and those for access times")
            }
            _ => Ok(()),
        }
    }
}

/// The sizes that a caller accepts.
#[derive(Clone, Copy)]
pub struct Range {
    pub least: u64,
    pub most: u64,
}

impl Range {
    pub fn parse(range: Option<CapacityRange>) -> Result<Range> {
        let CapacityRange { required_bytes, limit_bytes } = range.unwrap_or_default();
        match (u64::try_from(required_bytes), u64::try_from(limit_bytes)) {
            (Ok(least), Ok(0)) => Ok(Range { least, most: u64::MAX }),
            (Ok(least), Ok(most)) if least <= most => Ok(Range { least, most }),
            _ => Err(Status::invalid_argument("capacity_range is negative, or its limit is below what it requires")),
        }
    }

    pub fn contains(self, size: u64) -> bool {
        (self.least..=self.most).contains(&size)
    }

    /// The least acceptable size from `floor` up.
    pub fn at_least(self, floor: u64) -> Result<u64> {
        Some(self.least.max(floor)).filter(|size| *size <= self.most).ok_or_else(|| {
            Status::out_of_range(format!("the volume needs {floor} bytes, above the limit of {}", self.most))
        })
    }
}

/// CSI counts in signed integers.
pub fn signed(count: u64) -> i64 {
    i64::try_from(count).unwrap_or(i64::MAX)
}
