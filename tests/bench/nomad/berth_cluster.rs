//! Berth, with its embedded store and default timings.

use std::path::Path;

use berth::api::{Key, Kind, Ref};
use berth::client::{Call, Client, Config, Query, items, path_of};
use serde_json::{Value, json};

use crate::cluster::{Cluster, NODES, PLUGIN, Placement, Role, SOON, Site, TASK_MEMORY_MIB, task_command, until};

/// The sandbox has its own loopback, so the port is free.
const SERVER: &str = "127.0.0.1:7443";
const NAMESPACE: &str = "default";

pub struct Berth {
    site: Site,
    client: Client,
}

impl Berth {
    async fn create(&self, kind: Kind, name: &str, spec: Value) -> anyhow::Result<()> {
        let path = Query::all(kind).within(&NAMESPACE.into()).path();
        self.client.json::<Value>(Call::post(path).body(&json!({"metadata": {"name": name}, "spec": spec}))).await?;
        Ok(())
    }

    async fn ready_nodes(&self) -> anyhow::Result<usize> {
        let nodes = items(self.client.json(Query::all(Kind::Node).call()).await?);
        let conditions = nodes.iter().filter_map(|node| node["status"]["conditions"].as_array()).flatten();
        Ok(conditions.filter(|it| it["type"] == "Ready" && it["status"] == "True").count())
    }
}

fn path(kind: Kind, name: &str) -> String {
    path_of(&Ref::new(kind, &Key::new(NAMESPACE, name)))
}

impl Cluster for Berth {
    async fn start(site: &Site) -> anyhow::Result<Self> {
        site.start("server", &format!("controller --listen {SERVER} --data-dir server"))?;
        let kubeconfig = site.folder.join("server/kubeconfig");
        let connect = async || {
            let berth = Self { site: site.clone(), client: Client::new(&Config::load(&kubeconfig)?)? };
            berth.ready_nodes().await.map(|_| Some(berth))
        };
        let berth = until("the controller answers", SOON, connect).await?;
        for node in NODES {
            let join = format!("--server {SERVER} --token-file server/join-token");
            // The agents share one loopback, where only one could serve names.
            site.start(node, &format!("agent {join} --name {node} --data-dir {node} --dns off"))?;
        }
        let all_ready = async || Ok((berth.ready_nodes().await? == NODES.len()).then_some(()));
        until("the nodes are ready", SOON, all_ready).await?;
        // Nomad always detaches volumes from a lost node.
        berth.create(Kind::Plugin, PLUGIN, json!({"onNodeLoss": "Detach"})).await?;
        Ok(berth)
    }

    async fn run_plugin(&self, role: Role, placement: Placement) -> anyhow::Result<()> {
        let kind = match role {
            Role::Controller => "Controller",
            Role::Node => "Node",
        };
        let command = self.site.plugin_command(role);
        let task = json!({"name": "plugin", "command": command, "csiPlugin": {"name": PLUGIN, "type": kind}});
        let job_type = if placement == Placement::EveryNode { "System" } else { "Service" };
        self.create(Kind::Job, role.name(), json!({"type": job_type, "tasks": [task]})).await
    }

    async fn healthy_instances(&self) -> anyhow::Result<u64> {
        let plugin: Value = self.client.json(Call::get(path(Kind::Plugin, PLUGIN))).await?;
        Ok(["controllersHealthy", "nodesHealthy"].iter().filter_map(|count| plugin["status"][count].as_u64()).sum())
    }

    async fn add_volume(&self, name: &str) -> anyhow::Result<()> {
        let spec = json!({"plugin": PLUGIN, "externalId": name, "accessMode": "SingleNodeWriter"});
        self.create(Kind::Volume, name, spec).await
    }

    async fn run_job(&self, name: &str) -> anyhow::Result<()> {
        let task = match &self.site.container {
            Some(container) => json!({
                "name": "main",
                "image": container.image,
                "pullPolicy": "Never",
                "command": task_command(Path::new("/busybox"), "/data"),
                "mounts": [{"volume": name, "path": "/data"}],
                "resources": {"memory": format!("{TASK_MEMORY_MIB}Mi")},
            }),
            None => json!({
                "name": "main",
                "command": task_command(&self.site.busybox, "data"),
                "mounts": [{"volume": name, "path": "data"}],
            }),
        };
        self.create(Kind::Job, name, json!({"tasks": [task]})).await
    }

    async fn remove_job(&self, name: &str) -> anyhow::Result<()> {
        self.client.json::<Value>(Call::delete(path(Kind::Job, name))).await?;
        Ok(())
    }

    async fn drain(&self, node: &str) -> anyhow::Result<()> {
        self.client.json::<Value>(Call::merge_patch(path(Kind::Node, node), &json!({"spec": {"drain": true}}))).await?;
        Ok(())
    }
}
