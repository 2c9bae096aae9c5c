//! What a small cluster left on disk in format 1. Every later release must read it, so never write these files anew.
//!
//! The agent's journal has its fixture beside its parser, in `src/agent/`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use berth::api::{Kind, Object};
use berth::client::Config;
use berth::proto::csi::controller_client::ControllerClient;
use berth::proto::csi::volume_capability::access_mode::Mode;
use berth::proto::csi::volume_capability::{AccessMode, AccessType, MountVolume};
use berth::proto::csi::volume_content_source::{SnapshotSource, Type};
use berth::proto::csi::{
    CreateVolumeRequest, ListSnapshotsRequest, ListVolumesRequest, VolumeCapability, VolumeContentSource,
};
use berth::store::{Key, Location, Sealed, Store};
use futures::TryStreamExt;
use serde_json::Value;

use crate::support::cluster::text;
use crate::support::lone_plugin::LonePlugin;
use crate::support::site::Site;

/// Seals the fixtures' Secret and CA, which guard nothing.
const KEY: &str = "the key of the format-1 fixtures";
const KINDS: [&str; 12] = [
    "jobs",
    "jobversions",
    "allocations",
    "plugins",
    "volumes",
    "attachments",
    "snapshots",
    "secrets",
    "nodes",
    "events",
    "tokens",
    "epochs",
];

/// With a copy of the fixtures in the folder `old`.
fn site() -> Site {
    let site = Site::new();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/formats/1");
    assert!(Command::new("cp").arg("-R").arg(fixtures).arg(site.path("old")).status().unwrap().success());
    fs::write(site.path("key"), KEY).unwrap();
    site
}

/// A status ignores fields that it does not know, so one that was renamed would be dropped without a word.
#[track_caller]
fn assert_kept(stored: &Value, read: &Value, at: &str) {
    match stored {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| assert_kept(field, &read[name], &format!("{at}.{name}")));
        }
        Value::Array(items) => items.iter().zip(0usize..).for_each(|(item, index)| assert_kept(item, &read[index], at)),
        _ => assert_eq!(stored, read, "{at}"),
    }
}

/// Checks that each record is read whole, and gives the CA's certificate.
#[tokio::main(flavor = "current_thread")]
async fn read_records(store: &str, key: &str) -> String {
    let raw = Location::Embedded(store.into()).open().await.unwrap();
    let store = Sealed::new(raw, Some(Key::read(key.as_ref()).unwrap()), &["access/", "records/secrets/"]);
    for plural in KINDS {
        let kind = Kind::from_plural(plural).unwrap();
        let pages: Vec<_> = store.list(&format!("records/{}/", kind.plural())).try_collect().await.unwrap();
        assert!(!pages[0].entries.is_empty(), "there are no {plural}");
        for entry in pages.iter().flat_map(|page| &page.entries) {
            let stored: Value = serde_json::from_slice(&entry.value).unwrap();
            let record = Object::deserialize_as(kind, stored.clone()).expect(&entry.key);
            assert_kept(&stored, &serde_json::to_value(&record).unwrap(), &entry.key);
        }
    }
    let json =
        async |key: &str| serde_json::from_slice::<Value>(&store.get(key).await.unwrap().unwrap().value).unwrap();
    assert_eq!(json("records/secrets/default/db").await["spec"]["data"]["password"], "swordfish");
    text(&json("access/authority").await["certificate"])
}

fn assert_serves_the_fixture(site: &mut Site, folder: &str) {
    let authority = read_records(&site.path(&format!("{folder}/store.redb")), &site.path("key"));
    site.controller(folder, &["--secrets-key-file", "key"]);
    assert_eq!(Config::load(&site.kubeconfig).unwrap().authority, authority.as_bytes());

    let jobs: BTreeSet<_> = site.list("jobs").iter().map(|job| text(&job["metadata"]["name"])).collect();
    assert_eq!(jobs, ["db", "local", "report"].map(String::from).into());
    assert_eq!(site.get("job/db")["spec"]["tasks"][0]["secretEnv"]["PASSWORD"]["secret"], "db");
    let copy = &site.allocations("db")[0];
    let attachment = &site.list("attachments")[0];
    assert_eq!(attachment["spec"]["node"], "n1");
    assert_eq!(attachment["status"]["claims"][0]["uid"], text(&copy["metadata"]["uid"]));
    assert_eq!(site.get("volume/db-data-0")["status"]["externalId"], text(&attachment["spec"]["externalId"]));
    assert!(text(&site.get("snapshot/nightly")["status"]["externalId"]).starts_with("snap-"));
    assert!(site.run("token list").contains("viewer"));
}

#[test]
fn a_store_of_format_1_is_served_with_records_of_every_kind() {
    assert_serves_the_fixture(&mut site(), "old");
}

/// Otherwise an upgrade of Berth would restart every task.
#[test]
fn a_job_of_format_1_keeps_its_version_when_it_is_planned_again() {
    let mut site = site();
    site.controller("old", &["--secrets-key-file", "key"]);
    let version = text(&site.allocations("db")[0]["spec"]["version"]);
    site.run("scale job/db --replicas 2");
    let job = site.once("job/db", "is planned again", |job| job["status"]["observedGeneration"] == 2);
    assert_eq!(job["status"]["version"], version);
}

#[test]
fn a_backup_of_format_1_restores_records_of_every_kind() {
    let mut site = site();
    site.run("store restore old/cluster.backup --data-dir new");
    assert_serves_the_fixture(&mut site, "new");
}

#[tokio::test]
async fn a_pool_of_format_1_keeps_its_volumes_attachments_and_snapshots() -> anyhow::Result<()> {
    let site = site();
    let mut command = tokio::process::Command::from(site.command(&["csi-local", "--pool", "old/pool"]));
    let plugin = LonePlugin::start(command.env("BERTH_LOG", "warn"), site.path("").as_ref(), "n2").await?;
    let mut controller = ControllerClient::new(plugin.channel.clone());

    let mut volumes = Vec::new();
    for entry in controller.list_volumes(ListVolumesRequest::default()).await?.into_inner().entries {
        volumes.push((entry.status.unwrap().published_node_ids, entry.volume.unwrap()));
    }
    let (nodes, used) = volumes.iter().find(|(nodes, _)| !nodes.is_empty()).unwrap();
    assert_eq!((volumes.len(), nodes.join(","), used.capacity_bytes), (2, "n1".into(), 16 << 20));

    let snapshots = controller.list_snapshots(ListSnapshotsRequest::default()).await?.into_inner().entries;
    let snapshot = snapshots[0].snapshot.clone().unwrap();
    assert_eq!(snapshot.source_volume_id, used.volume_id);
    let source = Type::Snapshot(SnapshotSource { snapshot_id: snapshot.snapshot_id });
    let capability = VolumeCapability {
        access_mode: Some(AccessMode { mode: Mode::SingleNodeWriter.into() }),
        access_type: Some(AccessType::Mount(MountVolume::default())),
    };
    let request = CreateVolumeRequest {
        name: "restored".into(),
        volume_capabilities: vec![capability],
        volume_content_source: Some(VolumeContentSource { r#type: Some(source) }),
        ..CreateVolumeRequest::default()
    };
    let restored = controller.create_volume(request).await?.into_inner().volume.unwrap();
    for id in [&used.volume_id, &restored.volume_id] {
        assert_eq!(fs::read_to_string(site.path(&format!("old/pool/volumes/{id}/data/greeting")))?, "hello\n");
    }
    Ok(())
}
