//! Manifests go in and a readable plan comes out: `cases/NAME.yaml` is played, and compared with `cases/NAME.plan`.
//!
//! A case's first document is its [`Setting`]. Each later one is a manifest to apply, or something that [`Happens`].
//! After each the reconcilers run until a whole pass writes nothing. `UPDATE_GOLDEN=1` rewrites the plans.

use std::path::Path;

use serde::Deserialize;

use super::world::World;
use crate::api::{CallError, Capability, DEFAULT_NAMESPACE, JobSpec, Kind, Method, Object, SnapshotSpec, VolumeSpec};
use crate::yaml;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Setting {
    /// As `name` or `name:rack`.
    nodes: Vec<String>,
    /// If present, the plugin `disks` runs on every node. It creates, deletes and attaches, and can do these besides.
    driver: Option<Vec<Capability>>,
    #[serde(default)]
    max_volumes: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Happens {
    /// So many seconds pass.
    Pass(u64),
    /// The node falls silent.
    Unplug(String),
    /// A user deletes a record, given as `kind/name`.
    Delete(String),
    /// Tasks with these commands do not start from now on, and all others do.
    Broken(Vec<String>),
    /// These calls get no answer from now on, and all others succeed.
    Unanswered(Vec<Method>),
}

fn play(case: &str) -> String {
    let mut documents = case.split("\n---\n").map(|text| (text, yaml::to_json(text.as_bytes()).unwrap()));
    let setting = Setting::deserialize(documents.next().unwrap().1).unwrap();
    let mut world = World::with_nodes(&setting.nodes.iter().map(String::as_str).collect::<Vec<_>>());
    world.max_volumes = setting.max_volumes;
    if let Some(capabilities) = setting.driver {
        world.capabilities.extend(capabilities);
        world.run_plugin();
    }
    world.transcript.take();
    for (text, mut document) in documents {
        if let Some(kind) = document["kind"].as_str().and_then(Kind::from_name) {
            if kind.is_namespaced() {
                document["metadata"]["namespace"] = DEFAULT_NAMESPACE.into();
            }
            let object = Object::deserialize_as(kind, document).unwrap();
            world.transcript.add_heading(&format!("apply {}", object.reference()));
            world.apply_object(object);
        } else {
            world.transcript.add_heading(text.trim().lines().last().unwrap());
            happen(&mut world, Happens::deserialize(document).unwrap());
        }
    }
    world.transcript.take().trim_start().to_owned()
}

fn happen(world: &mut World, happens: Happens) {
    match happens {
        Happens::Pass(seconds) => world.pass(seconds),
        Happens::Unplug(node) => world.unplug(&node),
        Happens::Delete(record) => match record.split_once('/').unwrap() {
            ("job", name) => world.delete::<JobSpec>(name),
            ("volume", name) => world.delete::<VolumeSpec>(name),
            ("snapshot", name) => world.delete::<SnapshotSpec>(name),
            _ => panic!("a case cannot delete {record}"),
        },
        Happens::Broken(commands) => world.broken = commands.into_iter().collect(),
        Happens::Unanswered(methods) => {
            world.failures =
                methods.into_iter().map(|method| (method, CallError::NoAnswer("timed out".into()))).collect();
        }
    }
    world.settle();
}

#[test]
fn each_case_gives_its_plan() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/reconcile/tests/cases");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let cases: Vec<_> = paths.filter(|path| path.extension().is_some_and(|extension| extension == "yaml")).collect();
    assert!(!cases.is_empty());
    let mut differences = String::new();
    for case in cases {
        let plan = play(&std::fs::read_to_string(&case).unwrap());
        let golden = case.with_extension("plan");
        if std::env::var_os("UPDATE_GOLDEN").is_some() {
            std::fs::write(&golden, &plan).unwrap();
        }
        let expected = std::fs::read_to_string(&golden).unwrap_or_default();
        let diff = similar::TextDiff::from_lines(&expected, &plan);
        differences += &diff.unified_diff().header(&golden.to_string_lossy(), "now").to_string();
    }
    assert!(differences.is_empty(), "if these changes are meant, run with UPDATE_GOLDEN=1:\n{differences}");
}
