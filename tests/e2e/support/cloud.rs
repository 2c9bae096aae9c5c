//! The storage behind the test plugin: a folder that all of its instances and the test share.
//!
//! The plugin compiles this file too. A test reads disks, calls and violations from here, and injects faults.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tonic::Code;

/// The topology key under which `--zone` is reported.
pub const ZONE_KEY: &str = "test.csi.berth.dev/zone";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rpc {
    GetPluginInfo,
    GetPluginCapabilities,
    Probe,
    ControllerGetCapabilities,
    CreateVolume,
    DeleteVolume,
    ControllerPublishVolume,
    ControllerUnpublishVolume,
    ValidateVolumeCapabilities,
    ListVolumes,
    GetCapacity,
    CreateSnapshot,
    DeleteSnapshot,
    ListSnapshots,
    ControllerExpandVolume,
    ControllerModifyVolume,
    NodeGetCapabilities,
    NodeGetInfo,
    NodeStageVolume,
    NodeUnstageVolume,
    NodePublishVolume,
    NodeUnpublishVolume,
    NodeGetVolumeStats,
    NodeExpandVolume,
}

/// Nodes go by Berth's names here, though the plugin's own node ids differ.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Disk {
    pub id: String,
    pub bytes: i64,
    /// What the node has grown the file system to.
    pub usable_bytes: i64,
    pub zone: Option<String>,
    pub source: Option<String>,
    pub parameters: BTreeMap<String, String>,
    pub mutable_parameters: BTreeMap<String, String>,
    /// Empty for a disk that a test added.
    pub context: BTreeMap<String, String>,
    pub attached: BTreeSet<String>,
    pub staged: BTreeMap<String, PathBuf>,
    pub published: Vec<Mount>,
    /// What NodeGetVolumeStats says is wrong with it, until it is staged afresh.
    pub abnormal: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub node: String,
    pub path: PathBuf,
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub disk: String,
    pub bytes: i64,
    pub taken: SystemTime,
    pub ready: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub rpc: Rpc,
    /// The disk's id, or the snapshot's for calls on one; empty for calls about neither.
    pub volume: String,
    /// The node that it names, or else the one where it was served.
    pub node: String,
    pub served_by: Instance,
    pub deadline: Option<Duration>,
    pub secrets: BTreeMap<String, String>,
    pub capability: Option<Capability>,
    pub began: SystemTime,
    /// `None` while it runs, and for good if the plugin died meanwhile.
    pub ended: Option<(SystemTime, i32)>,
}

impl Call {
    /// `Cancelled` where the caller gave up first.
    pub fn code(&self) -> Option<Code> {
        self.ended.map(|(_, code)| code.into())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Capability {
    /// As CSI spells it, such as `SINGLE_NODE_WRITER`.
    pub mode: String,
    pub block: bool,
    pub fs_type: String,
    pub mount_flags: Vec<String>,
    pub mount_group: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub pid: u32,
    pub node: String,
    pub allocation: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// Does nothing and never answers.
    Hang,
    /// Does its work and never answers.
    HangAfter,
    /// Never answers, and does its work this much later even if the caller has gone.
    LandLate(Duration),
    /// Waits for as long as the fault is in place, then goes on as usual.
    Hold,
    Delay(Duration),
    /// Does nothing and answers with this gRPC code.
    Fail(i32),
    /// Does its work and answers with this gRPC code.
    FailAfter(i32),
}

impl Effect {
    pub fn fail(code: Code) -> Effect {
        Effect::Fail(code.into())
    }

    pub fn fail_after(code: Code) -> Effect {
        Effect::FailAfter(code.into())
    }
}

/// For example `Fault::new(Rpc::NodeStageVolume, Effect::Hang).on_node("n1").times(2)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub rpc: Rpc,
    pub effect: Effect,
    pub volume: Option<String>,
    pub node: Option<String>,
    pub remaining: Option<u32>,
}

impl Fault {
    /// Strikes every such call until it is cleared.
    pub fn new(rpc: Rpc, effect: Effect) -> Fault {
        Fault { rpc, effect, volume: None, node: None, remaining: None }
    }

    pub fn times(self, count: u32) -> Fault {
        Fault { remaining: Some(count), ..self }
    }

    pub fn on_volume(self, id: &str) -> Fault {
        Fault { volume: Some(id.into()), ..self }
    }

    pub fn on_node(self, node: &str) -> Fault {
        Fault { node: Some(node.into()), ..self }
    }

    pub fn matches(&self, call: &Call) -> bool {
        self.rpc == call.rpc
            && self.volume.as_ref().is_none_or(|volume| *volume == call.volume)
            && self.node.as_ref().is_none_or(|node| *node == call.node)
    }
}

/// What the test has arranged.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Script {
    pub faults: Vec<Fault>,
    pub dead_nodes: BTreeSet<String>,
    pub zones: BTreeMap<String, String>,
    pub open_gates: BTreeSet<String>,
    /// The size of each zone's pool, for `--pools`.
    #[serde(default)]
    pub pools: BTreeMap<String, i64>,
    /// Added to the id in each reply to CreateVolume.
    pub id_suffix: String,
}

#[derive(Clone, Debug)]
pub struct Cloud {
    dir: PathBuf,
}

impl Cloud {
    /// Creates the folder if need be.
    pub fn open(dir: &Path) -> Cloud {
        for part in ["disks", "snapshots", "data", "instances", "busy"] {
            fs::create_dir_all(dir.join(part)).expect("the cloud's folder can be made");
        }
        Cloud { dir: dir.canonicalize().expect("the cloud's folder exists") }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The files of a disk or snapshot.
    pub fn data(&self, id: &str) -> PathBuf {
        self.dir.join("data").join(id)
    }

    pub fn disks(&self) -> Vec<Disk> {
        self.read_all("disks")
    }

    pub fn disk(&self, id: &str) -> Option<Disk> {
        read(&self.dir.join("disks").join(id))
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        self.read_all("snapshots")
    }

    pub fn snapshot(&self, id: &str) -> Option<Snapshot> {
        read(&self.dir.join("snapshots").join(id))
    }

    /// In order of arrival, unanswered ones included.
    pub fn calls(&self) -> Vec<Call> {
        let mut calls = Vec::new();
        let mut places = BTreeMap::new();
        // Each is logged as it begins and again as it ends.
        for (number, call) in self.read_lines::<(u64, Call)>("calls") {
            let place = *places.entry((call.served_by.pid, number)).or_insert(calls.len());
            if place == calls.len() { calls.push(call) } else { calls[place] = call }
        }
        calls
    }

    pub fn calls_of(&self, rpc: Rpc) -> Vec<Call> {
        self.calls().into_iter().filter(|call| call.rpc == rpc).collect()
    }

    /// Each breach of CSI's rules by the orchestrator. A test should end by finding none.
    pub fn violations(&self) -> Vec<String> {
        self.read_lines("violations")
    }

    /// The plugin's live processes, including those still behind a gate.
    pub fn instances(&self) -> Vec<Instance> {
        let is_locked = |instance: &Instance| {
            File::open(self.instance_file(instance.pid)).is_ok_and(|file| file.try_lock_shared().is_err())
        };
        self.read_all("instances").into_iter().filter(is_locked).collect()
    }

    pub fn inject(&self, fault: Fault) {
        self.edit_script(|script| script.faults.push(fault));
    }

    pub fn clear_faults(&self) {
        self.edit_script(|script| script.faults.clear());
    }

    /// Lets the instances that were started with `--gate name` open their sockets.
    pub fn open_gate(&self, name: &str) {
        self.edit_script(|script| script.open_gates.insert(name.into()));
    }

    /// Overrides `--zone` for one node. Call it before the plugin starts there.
    pub fn set_zone(&self, node: &str, zone: &str) {
        self.edit_script(|script| script.zones.insert(node.into(), zone.into()));
    }

    pub fn set_pool(&self, zone: &str, bytes: i64) {
        self.edit_script(|script| script.pools.insert(zone.into(), bytes));
    }

    /// Excuses detaching from `node` what is still mounted there.
    pub fn declare_dead(&self, node: &str) {
        self.edit_script(|script| script.dead_nodes.insert(node.into()));
    }

    /// Drops the node's mounts, leaving empty folders where they were. Its disks stay attached.
    pub fn reboot(&self, node: &str) {
        for Disk { id, .. } in self.disks() {
            self.edit_disk(&id, |disk| {
                disk.staged.remove(node);
                for mount in disk.published.extract_if(.., |mount| mount.node == node) {
                    // The plugin may have died between noting the mount and making its link.
                    let _ = fs::remove_file(&mount.path);
                    fs::create_dir_all(&mount.path).expect("a folder can take the link's place");
                }
            });
        }
    }

    /// An empty disk that Berth did not create.
    pub fn add_disk(&self, id: &str, bytes: i64) {
        fs::create_dir_all(self.data(id)).expect("the disk's folder can be made");
        let _lock = self.lock();
        self.put("disks", id, &Disk { id: id.into(), bytes, usable_bytes: bytes, ..Disk::default() });
    }

    /// Changes a disk behind Berth's back.
    pub fn edit_disk(&self, id: &str, edit: impl FnOnce(&mut Disk)) {
        let _lock = self.lock();
        let mut disk = self.disk(id).expect("the disk exists");
        edit(&mut disk);
        self.put("disks", id, &disk);
    }

    /// Makes ready the snapshots taken so far under `--slow-snapshots`.
    pub fn finish_snapshots(&self) {
        let _lock = self.lock();
        for snapshot in self.snapshots() {
            self.put("snapshots", &snapshot.id.clone(), &Snapshot { ready: true, ..snapshot });
        }
    }
}

/// The plugin's side.
impl Cloud {
    /// Held while changing anything. Readers need none, as files are replaced whole.
    pub fn lock(&self) -> File {
        let file = File::create(self.dir.join("lock")).expect("the cloud's lock can be opened");
        file.lock().expect("the cloud can be locked");
        file
    }

    pub fn script(&self) -> Script {
        read(&self.dir.join("script")).unwrap_or_default()
    }

    pub fn edit_script<T>(&self, edit: impl FnOnce(&mut Script) -> T) -> T {
        let _lock = self.lock();
        let mut script = self.script();
        let result = edit(&mut script);
        self.put("", "script", &script);
        result
    }

    pub fn instance_file(&self, pid: u32) -> PathBuf {
        self.dir.join("instances").join(pid.to_string())
    }

    pub fn put(&self, shelf: &str, name: &str, value: &impl Serialize) {
        let draft = self.dir.join("draft");
        fs::write(&draft, serde_json::to_vec(value).expect("JSON")).expect("the cloud can be written");
        fs::rename(draft, self.dir.join(shelf).join(name)).expect("the cloud can be written");
    }

    pub fn append(&self, log: &str, value: &impl Serialize) {
        let line = serde_json::to_string(value).expect("JSON") + "\n";
        let file = File::options().append(true).create(true).open(self.dir.join(log));
        file.and_then(|mut file| file.write_all(line.as_bytes())).expect("the cloud's log can be written");
    }

    fn read_all<T: DeserializeOwned>(&self, shelf: &str) -> Vec<T> {
        let entries = fs::read_dir(self.dir.join(shelf)).expect("the cloud can be listed");
        let paths: BTreeSet<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.iter().filter_map(|path| read(path)).collect()
    }

    fn read_lines<T: DeserializeOwned>(&self, log: &str) -> Vec<T> {
        let bytes = fs::read(self.dir.join(log)).unwrap_or_default();
        let whole = bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        whole.map(|line| serde_json::from_slice(line).expect("the cloud's log is JSON")).collect()
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    Some(serde_json::from_slice(&fs::read(path).ok()?).expect("the cloud's files are JSON"))
}
