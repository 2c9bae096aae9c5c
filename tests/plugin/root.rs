// A strict CSI plugin for the end-to-end tests. It acts like a cloud's block storage, stalls and fails as a test
// tells it to, and records each call and each breach of CSI's rules. A mount is a symbolic link, so it needs no root.
//
// tests/bench/nomad/plugin.rs includes this file, which therefore can have no inner attribute or `//!` comment.

mod calls;
#[allow(dead_code, reason = "the tests use the other half")]
#[path = "../e2e/support/cloud.rs"]
mod cloud;
mod controller;
mod node;
mod service;

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::Parser;
use cloud::{Cloud, Disk, Instance};
use tokio::net::UnixListener;
use tonic::{Code, Status};

type Result<T> = std::result::Result<T, Status>;

/// How often to look whether the test has changed its script.
const POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Role {
    Controller,
    Node,
    Monolith,
}

/// A way in which the plugin says that all is well and does the wrong thing.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Flaw {
    EmptyRestore,
    EmptyClone,
    /// A new disk holds a file that is somebody's.
    SecondHand,
    IdleGrowth,
    /// It takes `--bind-mounts` to honour a read-only mount at all.
    IgnoresReadOnly,
    /// A disk loses its files when it is detached.
    Forgetful,
    /// A node's `--bind-mounts` go when its instance is restarted.
    MountsDie,
}

#[derive(Parser)]
struct Options {
    /// The folder that all instances share
    #[arg(long)]
    cloud: PathBuf,
    #[arg(long, default_value = "monolith")]
    role: Role,
    /// Keep the socket closed until the test opens the gate of this name
    #[arg(long)]
    gate: Option<String>,
    /// Advertise topology, with this zone for the node and for disks that ask for none
    #[arg(long)]
    zone: Option<String>,
    /// Serve controller calls only for disks in this instance's zone
    #[arg(long, requires = "zone")]
    local_disks: bool,
    /// The most disks that a node can attach; 0 for no limit
    #[arg(long, default_value_t = 0)]
    max_volumes: u16,
    /// Have no controller service at all
    #[arg(long)]
    no_controller: bool,
    #[arg(long)]
    no_attach: bool,
    #[arg(long)]
    no_stage: bool,
    /// Offer neither snapshots nor clones
    #[arg(long)]
    no_snapshots: bool,
    /// New snapshots are not ready until the test finishes them
    #[arg(long)]
    slow_snapshots: bool,
    #[arg(long)]
    no_growth: bool,
    /// Grow only disks that no node has
    #[arg(long)]
    offline_growth: bool,
    /// Lack SINGLE_NODE_MULTI_WRITER, and like such drivers let several targets share a SINGLE_NODE_WRITER
    #[arg(long)]
    no_single_node_modes: bool,
    /// Offer ListVolumes, with the nodes that each disk is attached to
    #[arg(long)]
    list_published: bool,
    /// Offer GetCapacity, for the pools that the test has set
    #[arg(long, requires = "zone")]
    pools: bool,
    /// Offer VOLUME_MOUNT_GROUP
    #[arg(long)]
    mount_group: bool,
    /// Publish with bind mounts in place of links, which needs root
    #[arg(long)]
    bind_mounts: bool,
    /// Offer MODIFY_VOLUME, with the one mutable parameter `iops`
    #[arg(long)]
    modify: bool,
    #[arg(long)]
    flaw: Vec<Flaw>,
    #[arg(long, default_value = "1.0.0")]
    vendor_version: String,
    #[arg(long, env = "CSI_ENDPOINT")]
    endpoint: String,
    #[arg(long, env = "BERTH_NODE")]
    node: String,
    #[arg(long, env = "BERTH_ALLOC", default_value = "")]
    allocation: String,
}

struct Plugin {
    options: Options,
    cloud: Cloud,
    instance: Instance,
}

impl Plugin {
    /// Records a breach by the orchestrator, and gives the error to refuse it with.
    fn foul(&self, code: Code, what: String) -> Status {
        self.cloud.append("violations", &what);
        Status::new(code, what)
    }

    /// Refuses, as a breach, unless `holds`.
    fn demand(&self, holds: bool, code: Code, otherwise: impl std::fmt::Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.foul(code, otherwise.to_string())) }
    }

    fn disk(&self, id: &str) -> Result<Disk> {
        self.cloud.disk(id).ok_or_else(|| Status::not_found(format!("there is no disk {id}")))
    }

    fn save(&self, disk: &Disk) {
        self.cloud.put("disks", &disk.id, disk);
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.options.flaw.contains(&flaw)
    }

    fn attaches(&self) -> bool {
        !self.options.no_attach && !self.options.no_controller
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut options = Options::parse();
    let cloud = Cloud::open(&options.cloud);
    let instance =
        Instance { pid: std::process::id(), node: options.node.clone(), allocation: options.allocation.clone() };
    let lock = cloud.lock();
    cloud.put("instances", &instance.pid.to_string(), &instance);
    let alive = File::open(cloud.instance_file(instance.pid))?;
    alive.lock()?;
    drop(lock);

    while options.gate.as_ref().is_some_and(|gate| !cloud.script().open_gates.contains(gate)) {
        tokio::time::sleep(POLL).await;
    }
    if options.flaw.contains(&Flaw::MountsDie) {
        let mounts = cloud.disks().into_iter().flat_map(|disk| disk.published);
        mounts.filter(|mount| mount.node == options.node).for_each(|mount| node::unmount_all(&mount.path));
    }
    options.zone = cloud.script().zones.remove(&options.node).or(options.zone);
    let socket = options.endpoint.trim_start_matches("unix://");
    let _ = std::fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    cloud.append("sockets", &SystemTime::now());
    service::serve(Plugin { options, cloud, instance }, listener).await
}
