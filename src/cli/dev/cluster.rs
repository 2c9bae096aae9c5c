//! The controller and the agents of `dev`, started through the same flags as their own commands.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::sync::Barrier;

use crate::api::{Key, Kind, Ref, Span};
use crate::cli::exit::bad_input;
use crate::cli::{agent, controller, out};

const DEFAULT_NODES: u8 = 3;

pub struct Local {
    folder: PathBuf,
    controller: controller::Running,
    agents: Vec<(String, agent::Running)>,
}

impl Local {
    /// Starts the controller alone.
    pub async fn open(folder: &Path, listen: &str) -> anyhow::Result<Self> {
        // A task that runs as another user must be able to pass through to its own folder.
        let made = std::fs::DirBuilder::new().recursive(true).mode(0o711).create(folder);
        let folder = made
            .and_then(|()| folder.canonicalize())
            .with_context(|| format!("cannot use the data folder {}", folder.display()))?;
        let controller =
            controller::start(options([("data-dir", folder.clone().into()), ("listen", listen.into())])?).await?;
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

    pub async fn start_nodes(&mut self, count: Option<u8>) -> anyhow::Result<Vec<Ref>> {
        let before = (1..=u8::MAX).take_while(|number| self.folder.join(name(*number)).is_dir()).last();
        let count = count.or(before).unwrap_or(DEFAULT_NODES);
        if let Some(before) = before.filter(|before| *before > count) {
            out::warn(format_args!(
                "this cluster has had {before} nodes; what was on the others waits until they are fenced"
            ));
        }
        for number in 1..=count {
            let flags = [
                ("server", format!("https://{}", self.reachable_address()).into()),
                ("token-file", self.controller.join_token.clone().into()),
                ("name", name(number).into()),
                ("data-dir", self.folder.join(name(number)).into()),
                ("shared-dir", self.folder.clone().into()),
                // An address each, so that copies on different nodes can listen on the same port.
                ("address", format!("127.0.0.{}", 10 + u16::from(number)).into()),
            ];
            self.agents.push((name(number), agent::start(options(flags)?).await?));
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
        // The others must not wait for it when they wind down.
        let (name, _) = self.agents.remove(index);
        failure.err().unwrap_or_else(|| anyhow!("it has stopped")).context(format!("the agent of {name}"))
    }

    /// Names what is still running or mounted when the time is up.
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

fn options<T: clap::Args + clap::FromArgMatches, const N: usize>(flags: [(&str, OsString); N]) -> anyhow::Result<T> {
    let words = flags.map(|(flag, value)| [format!("--{flag}=").into(), value].join("".as_ref()));
    let matches = T::augment_args(clap::Command::new("dev").no_binary_name(true)).try_get_matches_from(words);
    matches
        .and_then(|matches| T::from_arg_matches(&matches))
        .map_err(|error| bad_input(error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")))
}
