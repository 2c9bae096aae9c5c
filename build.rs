//! Compiles `proto/` with protox, which needs no protoc.

/// Messages that hold secrets or mount flags. `src/proto.rs` gives each a `Debug` that leaves them out.
const SENSITIVE: &[&str] = &[
    ".csi.v1.ControllerExpandVolumeRequest",
    ".csi.v1.ControllerModifyVolumeRequest",
    ".csi.v1.ControllerPublishVolumeRequest",
    ".csi.v1.ControllerUnpublishVolumeRequest",
    ".csi.v1.CreateSnapshotRequest",
    ".csi.v1.CreateVolumeRequest",
    ".csi.v1.DeleteSnapshotRequest",
    ".csi.v1.DeleteVolumeRequest",
    ".csi.v1.ListSnapshotsRequest",
    ".csi.v1.NodeExpandVolumeRequest",
    ".csi.v1.NodePublishVolumeRequest",
    ".csi.v1.NodeStageVolumeRequest",
    ".csi.v1.ValidateVolumeCapabilitiesRequest",
    ".csi.v1.VolumeCapability.MountVolume",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = Vec::new();
    for entry in std::fs::read_dir("proto")? {
        files.push(entry?.path());
    }
    files.sort();
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug(SENSITIVE)
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
