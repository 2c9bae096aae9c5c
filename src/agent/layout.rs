//! Where things are on the node. No name that a user chose appears in a path.

use std::path::PathBuf;

use crate::api::{AllocationId, AttachmentId, Name, short_digest};
use crate::workload::TaskId;

pub(super) const SOCKET_NAME: &str = "csi.sock";

pub(super) fn task_id(allocation: AllocationId, task: &Name) -> TaskId {
    TaskId::new(&allocation.to_string(), task)
}

#[derive(Clone, Debug)]
pub struct Layout {
    /// The folder that holds all staging and target paths.
    pub volumes: PathBuf,
    /// The folder that holds the plugins' sockets. Its path must be short: see [`Layout::sockets_fit`].
    pub sockets: PathBuf,
    /// What process tasks get as `BERTH_DATA_DIR`.
    pub shared: PathBuf,
}

impl Layout {
    /// The kernel takes a socket's path only if it is under 108 bytes.
    pub(super) fn sockets_fit(&self) -> bool {
        self.socket(AllocationId::default()).as_os_str().len() < 108
    }

    pub fn socket_folder(&self, instance: AllocationId) -> PathBuf {
        self.sockets.join(short_digest(&instance, 12))
    }

    pub fn socket(&self, instance: AllocationId) -> PathBuf {
        self.socket_folder(instance).join(SOCKET_NAME)
    }

    /// All instances of a plugin share this folder, so that each can unmount what the one before it mounted.
    pub(super) fn plugin_tree(&self, plugin: &Name) -> PathBuf {
        self.volumes.join(short_digest(plugin, 8))
    }

    pub(super) fn attachment(&self, plugin: &Name, attachment: AttachmentId) -> PathBuf {
        self.plugin_tree(plugin).join(attachment.to_string())
    }

    pub(super) fn staging(&self, plugin: &Name, attachment: AttachmentId) -> PathBuf {
        self.attachment(plugin, attachment).join("stage")
    }

    pub(super) fn target(&self, plugin: &Name, attachment: AttachmentId, allocation: AllocationId) -> PathBuf {
        self.attachment(plugin, attachment).join(allocation.to_string())
    }
}
