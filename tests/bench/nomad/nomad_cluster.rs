//! Nomad, with its log on disk and default timings. It is on loopback, and looks for no other service.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use http::{Method, Request};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::cluster::{Cluster, NODES, PLUGIN, Placement, Role, SOON, Site, TASK_MEMORY_MIB, task_command, until};

const LOOPBACK: &str = "127.0.0.1";
/// The server's HTTP port. Each agent has the next two as well, and the clients follow in steps of ten.
const SERVER_PORT: u16 = 4646;
const ACCESS_MODE: &str = "single-node-writer";
const ATTACHMENT_MODE: &str = "file-system";
const HOUR_IN_NANOSECONDS: u64 = 3600 * 1_000_000_000;

pub struct Nomad {
    site: Site,
}

/// A null body is left out.
async fn call(method: Method, path: &str, body: Value) -> anyhow::Result<Value> {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let request = Request::builder().method(&method).uri(format!("/v1/{path}")).header("host", LOOPBACK).body(body)?;
    let exchange = async {
        let stream = TcpStream::connect((LOOPBACK, SERVER_PORT)).await?;
        stream.set_nodelay(true)?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status.is_success(), "{}", String::from_utf8_lossy(&body).trim());
        Ok(if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? })
    };
    let answer = tokio::time::timeout(SOON, exchange).await.unwrap_or_else(|late| Err(late.into()));
    answer.with_context(|| format!("{method} /v1/{path}"))
}

async fn list(path: &str) -> anyhow::Result<Vec<Value>> {
    Ok(serde_json::from_value(call(Method::GET, path, Value::Null).await?)?)
}

/// `role` is `server` or `client`, and `settings` is the block of that name.
fn start_agent(site: &Site, name: &str, port: u16, role: &str, settings: Value) -> anyhow::Result<()> {
    let docker = json!({
        "endpoint": site.engine(),
        // Otherwise it would remove the image after its first use, and the containers of any other Nomad.
        "gc": [{"image": false, "dangling_containers": [{"enabled": false}]}],
    });
    let config = json!({
        "name": name,
        "data_dir": site.folder.join(name),
        "bind_addr": LOOPBACK,
        "advertise": {"http": LOOPBACK, "rpc": LOOPBACK, "serf": LOOPBACK},
        "ports": {"http": port, "rpc": port + 1, "serf": port + 2},
        "disable_update_check": true,
        "consul": {"auto_advertise": false, "server_auto_join": false, "client_auto_join": false},
        "vault": {"enabled": false},
        "plugin": [{"raw_exec": [{"config": [{"enabled": true}]}]}, {"docker": [{"config": [docker]}]}],
        role: settings,
    });
    fs::write(site.folder.join(format!("{name}.json")), config.to_string())?;
    site.start(name, &format!("agent -config {name}.json"))
}

fn client_settings(site: &Site) -> Value {
    json!({
        "enabled": true,
        "servers": [format!("{LOOPBACK}:{}", SERVER_PORT + 1)],
        "network_interface": "lo",
        "options": {
            "fingerprint.denylist": "env_aws,env_azure,env_digitalocean,env_gce,consul,vault",
            "driver.allowlist": if site.container.is_some() { "raw_exec,docker" } else { "raw_exec,exec" },
        },
        // By default, every task would get a copy of the system's folders.
        "chroot_env": {site.busybox.display().to_string(): "/busybox"},
        // A virtual machine may not tell its clock rate.
        "cpu_total_compute": 100_000,
        // Collecting old allocations would slow the trial down.
        "gc_max_allocs": 1000,
        "gc_disk_usage_threshold": 99,
    })
}

fn task(driver: &str, command: &[String]) -> Value {
    json!({
        "Name": "main",
        "Driver": driver,
        "Config": {"command": command[0], "args": command[1..]},
        // The plugin and the task look for their node's name here.
        "Env": {"BERTH_NODE": "${node.unique.name}"},
        "Resources": {"CPU": 10, "MemoryMB": TASK_MEMORY_MIB},
    })
}

async fn submit(name: &str, placement: Placement, task: Value, volumes: Value) -> anyhow::Result<()> {
    let job_type = if placement == Placement::EveryNode { "system" } else { "service" };
    let group = json!({"Name": name, "Count": 1, "Tasks": [task], "Volumes": volumes});
    call(Method::POST, "jobs", json!({"Job": {"ID": name, "Type": job_type, "TaskGroups": [group]}})).await.map(drop)
}

impl Cluster for Nomad {
    async fn start(site: &Site) -> anyhow::Result<Self> {
        start_agent(site, "server", SERVER_PORT, "server", json!({"enabled": true, "bootstrap_expect": 1}))?;
        // It cannot place anything before it has a key to sign identities with.
        until("the server has a key", SOON, async || Ok(list("operator/keyring/keys").await?.pop())).await?;
        for (node, port) in NODES.into_iter().zip((SERVER_PORT + 10..).step_by(10)) {
            start_agent(site, node, port, "client", client_settings(site))?;
        }
        let all_ready = async || {
            let ready = list("nodes").await?.iter().filter(|node| node["Status"] == "ready").count();
            Ok((ready == NODES.len()).then_some(()))
        };
        until("the nodes are ready", SOON, all_ready).await?;
        Ok(Self { site: site.clone() })
    }

    /// Nomad expects a plugin to be in a container, and sends it paths under one base that is the same on every node.
    /// This one is a plain process, so it starts in its node's real folder, and the base is its working folder.
    async fn run_plugin(&self, role: Role, placement: Placement) -> anyhow::Result<()> {
        let folder =
            format!("{}/${{node.unique.name}}/client/csi/{}/{PLUGIN}", self.site.folder.display(), role.name());
        let busybox = self.site.busybox.display().to_string();
        let mut command = [&busybox, "sh", "-c", r#"cd "$0" && exec "$@""#, &folder].map(String::from).to_vec();
        command.extend(self.site.plugin_command(role));
        let mut task = task("raw_exec", &command);
        task["CSIPluginConfig"] =
            json!({"ID": PLUGIN, "Type": role.name(), "MountDir": "/csi", "StagePublishBaseDir": "/proc/self/cwd"});
        submit(role.name(), placement, task, Value::Null).await
    }

    async fn healthy_instances(&self) -> anyhow::Result<u64> {
        let plugin = call(Method::GET, &format!("plugin/csi/{PLUGIN}"), Value::Null).await?;
        Ok(["ControllersHealthy", "NodesHealthy"].iter().filter_map(|count| plugin[count].as_u64()).sum())
    }

    async fn add_volume(&self, name: &str) -> anyhow::Result<()> {
        let capability = json!({"AccessMode": ACCESS_MODE, "AttachmentMode": ATTACHMENT_MODE});
        let volume = json!({
            "ID": name,
            "Name": name,
            "ExternalID": name,
            "PluginID": PLUGIN,
            "RequestedCapabilities": [capability],
        });
        call(Method::PUT, &format!("volume/csi/{name}"), json!({"Volumes": [volume]})).await.map(drop)
    }

    /// A process runs under `exec`, since `raw_exec` cannot mount a volume.
    async fn run_job(&self, name: &str) -> anyhow::Result<()> {
        let driver = if self.site.container.is_some() { "docker" } else { "exec" };
        let mut task = task(driver, &task_command(Path::new("/busybox"), "/data"));
        match &self.site.container {
            Some(container) => task["Config"]["image"] = json!(container.image),
            // Berth's process has no namespace of its own to make and take down either.
            None => task["Config"]["pid_mode"] = json!("host"),
        }
        task["KillSignal"] = json!("SIGTERM");
        task["VolumeMounts"] = json!([{"Volume": "data", "Destination": "/data"}]);
        let volume = json!({
            "Name": "data",
            "Type": "csi",
            "Source": name,
            "AccessMode": ACCESS_MODE,
            "AttachmentMode": ATTACHMENT_MODE,
        });
        submit(name, Placement::OneNode, task, json!({"data": volume})).await
    }

    /// As `nomad job stop` does. After a purge, a client was seen to keep the task running.
    async fn remove_job(&self, name: &str) -> anyhow::Result<()> {
        call(Method::DELETE, &format!("job/{name}"), Value::Null).await.map(drop)
    }

    async fn drain(&self, node: &str) -> anyhow::Result<()> {
        let nodes = list("nodes").await?;
        let id = nodes.iter().find(|it| it["Name"] == node).and_then(|it| it["ID"].as_str()).context("no such node")?;
        let drain = json!({"DrainSpec": {"Deadline": HOUR_IN_NANOSECONDS}});
        call(Method::POST, &format!("node/{id}/drain"), drain).await.map(drop)
    }
}
