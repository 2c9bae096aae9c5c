//! The one table of access modes. Validation, placement, grants and the manual all read it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AccessMode {
    #[default]
    SingleNodeWriter,
    SingleNodeReader,
    SingleNodeMultiWriter,
    MultiNodeReader,
    MultiNodeSingleWriter,
    MultiNodeMultiWriter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    None,
    One,
    Many,
}

impl Limit {
    pub fn admits(self, count: usize) -> bool {
        match self {
            Self::None => count == 0,
            Self::One => count <= 1,
            Self::Many => true,
        }
    }
}

/// How many nodes, allocations and writers may use a volume at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub nodes: Limit,
    pub allocations: Limit,
    /// With `None`, every mount is read-only.
    pub writers: Limit,
}

/// The modes of the CSI specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CsiAccessMode {
    SingleNodeWriter,
    SingleNodeReaderOnly,
    MultiNodeReaderOnly,
    MultiNodeSingleWriter,
    MultiNodeMultiWriter,
    SingleNodeSingleWriter,
    SingleNodeMultiWriter,
}

impl AccessMode {
    pub const ALL: [Self; 6] = [
        Self::SingleNodeWriter,
        Self::SingleNodeReader,
        Self::SingleNodeMultiWriter,
        Self::MultiNodeReader,
        Self::MultiNodeSingleWriter,
        Self::MultiNodeMultiWriter,
    ];

    pub const fn access(self) -> Access {
        use Limit::{Many, None, One};
        let (nodes, allocations, writers) = match self {
            Self::SingleNodeWriter => (One, One, One),
            // CSI allows this mode one target path, so it cannot be shared even for reading.
            Self::SingleNodeReader => (One, One, None),
            Self::SingleNodeMultiWriter => (One, Many, Many),
            Self::MultiNodeReader => (Many, Many, None),
            Self::MultiNodeSingleWriter => (Many, Many, One),
            Self::MultiNodeMultiWriter => (Many, Many, Many),
        };
        Access { nodes, allocations, writers }
    }

    /// Whether an allocation that uses the volume this way must release it before its replacement can start on another
    /// node.
    pub fn is_exclusive(self, read_only: bool) -> bool {
        let access = self.access();
        access.nodes == Limit::One || !read_only && access.writers == Limit::One
    }

    /// The CSI mode to request. `has_multi_writer` says whether the driver advertises SINGLE_NODE_MULTI_WRITER.
    pub fn for_csi(self, has_multi_writer: bool) -> CsiAccessMode {
        match self {
            Self::SingleNodeMultiWriter if has_multi_writer => CsiAccessMode::SingleNodeMultiWriter,
            Self::SingleNodeWriter if has_multi_writer => CsiAccessMode::SingleNodeSingleWriter,
            Self::SingleNodeWriter | Self::SingleNodeMultiWriter => CsiAccessMode::SingleNodeWriter,
            Self::SingleNodeReader => CsiAccessMode::SingleNodeReaderOnly,
            Self::MultiNodeReader => CsiAccessMode::MultiNodeReaderOnly,
            Self::MultiNodeSingleWriter => CsiAccessMode::MultiNodeSingleWriter,
            Self::MultiNodeMultiWriter => CsiAccessMode::MultiNodeMultiWriter,
        }
    }
}

super::shown_by_name!(AccessMode, Limit, CsiAccessMode);
