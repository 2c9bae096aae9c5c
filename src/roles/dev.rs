//! The controller and the agents of `dev`, all in this process.

use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::sync::Barrier;

use super::{agent, controller, data_folder};
use crate::agent::machine;
use crate::api::{Key, Kind, Labels, Ref, Resources, Span};

pub struct DevCluster {
    folder: PathBuf,
    controller: controller::Running,
    agents: Vec<(String, agent::Running)>,
}

impl DevCluster {
    /// Starts the controller alone.
    pub async fn open(folder: &Path, listen: SocketAddr) -> anyhow::Result<Self> {
        // A task that runs as another user must be able to pass through to its own folder.
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o711).create(folder);
        let folder = made
            .and_then(|()| folder.canonicalize())
            .with_context(|| format!("cannot use the data folder {}", folder.display()))?;
        let setup = controller::Setup {
            data_dir: folder.clone(),
            location: data_folder::embedded_store(&folder),
            secrets_key: None,
            member: Default::default(),
            listen,
            advertise: None,
            other_hosts: Vec::new(),
            node_timeout: controller::DEFAULT_NODE_TIMEOUT,
        };
        let controller = controller::start(setup).await?;
        Ok(Self { folder, controller, agents: Vec::new() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn address(&self) -> SocketAddr {
        self.controller.address
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.controller.kubeconfig
    }

    pub fn has_nodes(&self) -> bool {
        !self.agents.is_empty()
    }

    /// How many nodes have a data folder from an earlier start, if any has.
    pub fn earlier_nodes(&self) -> Option<u8> {
        (1..=u8::MAX).take_while(|number| self.folder.join(name(*number)).is_dir()).last()
    }

    pub async fn start_nodes(&mut self, count: u8) -> anyhow::Result<Vec<Ref>> {
        for number in 1..=count {
            let setup = machine::Setup {
                name: name(number).into(),
                data_dir: self.folder.join(name(number)),
                shared_dir: Some(self.folder.clone()),
                servers: vec![format!("https://{}", self.reachable_address())],
                token_file: self.controller.join_token.clone(),
                // Each node has its own address, so that allocations on different nodes can listen on the same port.
                address: Some([127, 0, 0, number.saturating_add(10)].into()),
                capacity: Resources::default(),
                labels: Labels::new(),
                dns: Some(agent::DEFAULT_DNS),
                dns_upstreams: Vec::new(),
            };
            self.agents.push((name(number), agent::start(setup).await?));
        }
        Ok(self.agents.iter().map(|(name, _)| Ref::new(Kind::Node, &Key::global(name))).collect())
    }

    fn reachable_address(&self) -> SocketAddr {
        let mut address = self.address();
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(std::net::Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(std::net::Ipv6Addr::LOCALHOST.into()),
        }
        address
    }

    /// Resolves only if a role fails. Safe to cancel.
    pub async fn failure(&mut self) -> anyhow::Error {
        let (index, failure) = {
            let agents = self.agents.iter_mut().enumerate();
            let mut agents: FuturesUnordered<_> =
                agents.map(|(index, (_, agent))| async move { (index, agent.wait().await) }).collect();
            tokio::select! {
                failure = self.controller.wait() => return failure,
                Some(ended) = agents.next() => ended,
            }
        };
        // The failed agent is removed, so that the other agents do not wait for it when they wind down.
        let (name, _) = self.agents.remove(index);
        failure.err().unwrap_or_else(|| anyhow!("it has stopped")).context(format!("the agent of {name}"))
    }

    /// Winds down every agent, and returns what is still running or mounted when the time is up.
    pub async fn stop_nodes(&mut self, within: Span) -> Vec<String> {
        let peers = &Arc::new(Barrier::new(self.agents.len()));
        let nodes = self.agents.drain(..).map(|(name, agent)| async move {
            let remaining = agent.wind_down(within.0, peers.clone()).await;
            remaining.into_iter().map(|what| format!("{what} on {name}")).collect::<Vec<_>>()
        });
        join_all(nodes).await.concat()
    }

    pub async fn stop(self) {
        self.controller.stop().await;
    }
}

fn name(number: u8) -> String {
    format!("node-{number}")
}
