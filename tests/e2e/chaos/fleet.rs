//! The cluster under test, and an operator's view of it.

use crate::support::switch::Switches;
use std::time::{Duration, Instant};

use berth::client::{Call, Client, Config, items};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use super::network::Network;
use crate::support::cloud::Cloud;
use crate::support::site::{Site, found, until};

pub const CONTROLLERS: [&str; 3] = ["c1", "c2", "c3"];
pub const NODES: [&str; 5] = ["n1", "n2", "n3", "n4", "n5"];

/// Short, so that a frozen controller holds nobody up for long.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Fleet {
    pub site: Mutex<Site>,
    pub cloud: Cloud,
    pub network: Network,
    pub switches: Switches,
    /// One for each controller, which never turns to another.
    clients: [Client; 3],
    runtime: Runtime,
}

impl Fleet {
    /// Returns once every node is ready.
    pub fn start(network: Network) -> Self {
        let mut site = Site::new();
        let berth = env!("CARGO_BIN_EXE_berth");
        let api = |controller: &str| format!("{}:7443", network.address(controller));
        site.kubeconfig = site.path("c1/kubeconfig").into();
        for name in CONTROLLERS {
            let mut controller = network.command(name, berth);
            controller.args(["controller", "--listen", &api(name), "--data-dir", &site.path(name), "--name", name]);
            controller.args(["--node-timeout", "3s"]);
            if name == CONTROLLERS[0] {
                site.spawn(name, controller.arg("--cluster-init"));
                let token =
                    found("it answers", || site.attempt(&["token", "create", "peers", "--role=controller"]).ok());
                std::fs::write(site.path("peers"), token).unwrap();
            } else {
                site.spawn(
                    name,
                    controller.args(["--join", &api(CONTROLLERS[0]), "--token-file", &site.path("peers")]),
                );
            }
        }
        site.controllers_read(&["Ready"; 3]);
        let token = site.path("c1/join-token");
        for node in NODES {
            let mut agent = network.command(node, berth);
            agent.args(["agent", "--name", node, "--data-dir", &site.path(node), "--token-file", &token]);
            agent.args(["--server", &CONTROLLERS.map(api).join(","), "--address", network.address(node)]);
            agent.env("DOCKER_HOST", format!("unix://{}", site.path("no-engine.sock")));
            site.spawn(node, agent.args(["--dns", "off"]));
        }

        let config = Config::load(&site.kubeconfig).unwrap();
        let clients =
            CONTROLLERS.map(|name| Client::new(&Config { servers: vec![api(name)], ..config.clone() }).unwrap());
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let switches = Switches::install(site.path("switches"));
        let fleet = Self { cloud: site.cloud.clone(), site: Mutex::new(site), network, switches, clients, runtime };
        for node in NODES {
            until(&format!("{node} is ready"), || fleet.node(node).is_some_and(|node| holds(&node, "Ready")));
        }
        fleet
    }

    /// No fault excuses a daemon that exits by itself.
    pub fn assert_running(&self, daemon: &str) {
        let mut site = self.site.lock();
        assert!(site.is_running(daemon) || self.switches.is_off(daemon), "{daemon} exited by itself");
    }

    /// One try. Without an answer, a write may or may not have taken effect.
    pub fn ask(&self, controller: usize, call: Call) -> Option<Value> {
        let answer = async { tokio::time::timeout(CALL_TIMEOUT, self.clients[controller].json(call)).await };
        self.runtime.block_on(answer).ok()?.ok()
    }

    pub fn ask_any(&self, call: Call) -> Option<Value> {
        self.ask(fastrand::usize(..CONTROLLERS.len()), call)
    }

    pub fn list(&self, kinds: &str) -> Option<Vec<Value>> {
        self.ask_any(Call::get(format!("/apis/berth.dev/v1/{kinds}"))).map(items)
    }

    pub fn node(&self, name: &str) -> Option<Value> {
        self.ask_any(Call::get(node_path(name)))
    }

    /// Insists until it is acknowledged. Each try names the version that it read, so that one which a frozen controller
    /// holds cannot land after the next edit, and drain a node for good.
    pub fn edit_node(&self, name: &str, spec: Value) {
        found(&format!("{name} takes {spec}"), || {
            let version = self.node(name)?["metadata"]["resourceVersion"].take();
            // A drain must go ahead even while the other faults leave its volumes nowhere to go.
            let metadata = json!({"resourceVersion": version, "annotations": {"berth.dev/force-drain": "true"}});
            let patch = json!({"metadata": metadata, "spec": spec});
            self.ask_any(Call::merge_patch(node_path(name), &patch))
        });
    }

    /// Who leads, as one controller sees it.
    pub fn leader_seen_by(&self, controller: usize) -> Option<usize> {
        let first = self.ask(controller, Call::get("/berth/v1/controllers"))?["controllers"].get(0)?.clone();
        let host = first.as_str()?.split(':').next()?;
        CONTROLLERS.iter().position(|name| self.network.address(name) == host)
    }

    /// The process of the node's plugin.
    pub fn plugin_on(&self, node: &str) -> Option<u32> {
        self.cloud.instances().iter().find(|instance| instance.node == node).map(|instance| instance.pid)
    }
}

fn node_path(name: &str) -> String {
    format!("/apis/berth.dev/v1/nodes/{name}")
}

pub fn path_of(kinds: &str) -> String {
    format!("/apis/berth.dev/v1/namespaces/default/{kinds}")
}

pub fn holds(record: &Value, condition: &str) -> bool {
    let mut conditions = record["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == condition && it["status"] == "True")
}

/// For what other faults may rightly prevent.
pub fn within(seconds: u64, mut happened: impl FnMut() -> bool) -> bool {
    let give_up = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < give_up {
        if happened() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    false
}
