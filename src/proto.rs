//! Code generated from `proto/`.

/// The Container Storage Interface.
pub mod csi {
    tonic::include_proto!("csi.v1");

    /// Implements `Debug` with only the listed fields, so that a field added later stays hidden too.
    macro_rules! debug_only {
        ($($message:ty { $($field:ident),* })*) => {$(
            impl std::fmt::Debug for $message {
                fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                    f.debug_struct(stringify!($message))
                        $(.field(stringify!($field), &self.$field))*
                        .finish_non_exhaustive()
                }
            }
        )*};
    }

    debug_only! {
        ControllerExpandVolumeRequest { volume_id, capacity_range }
        ControllerModifyVolumeRequest { volume_id }
        ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, readonly }
        ControllerUnpublishVolumeRequest { volume_id, node_id }
        CreateSnapshotRequest { name, source_volume_id }
        CreateVolumeRequest { name, capacity_range, volume_capabilities, volume_content_source }
        DeleteSnapshotRequest { snapshot_id }
        DeleteVolumeRequest { volume_id }
        ListSnapshotsRequest { snapshot_id, source_volume_id }
        NodeExpandVolumeRequest { volume_id, volume_path, capacity_range }
        NodePublishVolumeRequest { volume_id, target_path, volume_capability, readonly }
        NodeStageVolumeRequest { volume_id, staging_target_path, volume_capability }
        ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities }
        volume_capability::MountVolume { fs_type }
    }
}

/// The link between agents and controllers.
pub mod link {
    tonic::include_proto!("berth.link.v1");
}

#[cfg(test)]
mod tests {
    use super::csi::volume_capability::{AccessType, MountVolume};
    use super::csi::{NodeStageVolumeRequest, VolumeCapability};

    #[test]
    fn debug_shows_neither_secrets_nor_mount_flags() {
        let mount = MountVolume { mount_flags: vec!["password=hunter2".into()], ..Default::default() };
        let request = NodeStageVolumeRequest {
            volume_id: "vol-1".into(),
            secrets: [("key".into(), "hunter2".into())].into(),
            volume_capability: Some(VolumeCapability {
                access_type: Some(AccessType::Mount(mount)),
                access_mode: None,
            }),
            ..Default::default()
        };
        let shown = format!("{request:?}");
        assert!(shown.contains("vol-1") && !shown.contains("hunter2"), "{shown}");
    }
}
