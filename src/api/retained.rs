//! Disks and snapshots that stay in the storage after their records have gone.
//!
//! Each is remembered by an Event that is never trimmed, until it is adopted or a user deletes the Event. A kind of its
//! own would stop a controller of release 1, which cannot read one.

use serde_json::{Value, json};

use super::{
    API_VERSION, Event, Kind, Metadata, Name, Reclaim, Size, Snapshot, SnapshotSpec, Volume, VolumeSpec, short_digest,
};

/// On the Event of a retained disk or snapshot: its [`Retained::mark`].
pub const RETAINED_LABEL: &str = "berth.dev/retained";
const MANIFEST_ANNOTATION: &str = "berth.dev/manifest";
const SIZE_ANNOTATION: &str = "berth.dev/size";

#[derive(Clone, Debug, PartialEq)]
pub struct Retained {
    /// The manifest that adopts it. It has no `mountFlags`, since every reader may see it.
    pub manifest: Value,
    pub size: Option<Size>,
}

impl Retained {
    pub fn of_volume(volume: &Volume) -> Option<Self> {
        let size = volume.status.capacity.or(volume.spec.capacity);
        let defaults = volume.status.defaults.as_deref().cloned().unwrap_or_default();
        let spec = VolumeSpec {
            external_id: Some(volume.disk_state().id()?.clone()),
            capacity: size,
            reclaim: Reclaim::Retain,
            create_on: None,
            source: None,
            backups: None,
            secret: volume.spec.secret.clone().or(defaults.secret),
            node_secret: volume.node_secret().map(|secret| secret.to_string().into()),
            fs_type: volume.fs_type().filter(|_| volume.spec.mode == super::VolumeMode::Filesystem),
            mount_flags: Vec::new(),
            parameters: volume.parameters(),
            context: volume.status.context.clone().into_inner(),
            topology: volume.status.topology.to_vec(),
            ..VolumeSpec::clone(&volume.spec)
        };
        Some(Self { manifest: manifest(Kind::Volume, &volume.metadata, json!(spec)), size })
    }

    pub fn of_snapshot(snapshot: &Snapshot) -> Option<Self> {
        let spec = SnapshotSpec {
            plugin: Some(snapshot.plugin()?.clone()),
            external_id: Some(snapshot.status.external_id.clone()?),
            secret: snapshot.secret().map(|secret| secret.to_string().into()),
            ..SnapshotSpec::default()
        };
        let size = snapshot.least_capacity();
        Some(Self { manifest: manifest(Kind::Snapshot, &snapshot.metadata, json!(spec)), size })
    }

    pub fn of_event(event: &Event) -> Option<Self> {
        let annotations = &event.metadata.annotations;
        let manifest = serde_json::from_str(annotations.get(MANIFEST_ANNOTATION)?).ok()?;
        Some(Self { manifest, size: annotations.get(SIZE_ANNOTATION).and_then(|size| size.parse().ok()) })
    }

    pub fn plugin(&self) -> &str {
        self.manifest["spec"]["plugin"].as_str().unwrap_or_default()
    }

    /// The id of the disk or snapshot in the storage.
    pub fn id(&self) -> &str {
        self.manifest["spec"]["externalId"].as_str().unwrap_or_default()
    }

    /// Identifies the disk or snapshot, whichever record had it.
    pub fn mark(&self) -> Name {
        short_digest(&(&self.manifest["kind"], self.plugin(), self.id()), 16)
    }

    /// Makes the Event with this metadata the one that remembers it.
    pub fn write_to(&self, metadata: &mut Metadata) {
        metadata.labels.insert(Name::new_static(RETAINED_LABEL), self.mark());
        metadata.annotations.insert(MANIFEST_ANNOTATION.into(), self.manifest.to_string());
        metadata.annotations.extend(self.size.map(|size| (SIZE_ANNOTATION.into(), size.to_string())));
    }
}

fn manifest(kind: Kind, of: &Metadata, spec: Value) -> Value {
    json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": of.name, "namespace": of.namespace}, "spec": spec})
}
