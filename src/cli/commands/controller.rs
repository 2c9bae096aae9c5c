//! `berth controller`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::store::Backend;
use crate::api::Span;
use crate::roles::controller::{self, DEFAULT_NODE_TIMEOUT, Setup};
use crate::roles::member::{self, Origin};
use crate::roles::systemd;
use crate::store::Key;

/// Run a controller: the API and, while it leads, the reconcilers
#[derive(Clone, Debug, clap::Parser)]
#[command(mut_arg("data_dir", |arg| arg.required(true)))]
#[command(after_help = "Examples:
  berth controller --data-dir /var/lib/berth --listen 0.0.0.0:7443 --advertise 10.0.0.1:7443
  berth controller --data-dir /var/lib/berth --listen 10.0.0.1:7443 --cluster-init
  berth controller --data-dir /var/lib/berth --listen 10.0.0.2:7443 --join https://10.0.0.1:7443 --token-file token
  berth controller --data-dir /var/lib/berth --listen 10.0.0.2:7443 --etcd http://e1:2379,http://e2:2379")]
pub struct Options {
    #[command(flatten)]
    backend: Backend,
    /// Where the API and the agents' links are served
    #[arg(long, default_value = "127.0.0.1:7443", value_name = "IP:PORT", value_parser = listen_address)]
    listen: SocketAddr,
    /// Where agents and other controllers reach this one [default: --listen, with the host's name for 0.0.0.0]
    #[arg(long, value_name = "HOST:PORT", value_parser = advertised_address)]
    advertise: Option<String>,
    /// Another DNS name or IP address for the certificate; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    tls_san: Vec<String>,
    /// How long a node may be silent before it is lost
    #[arg(long, default_value_t = DEFAULT_NODE_TIMEOUT, value_name = "DURATION", value_parser = node_timeout)]
    node_timeout: Span,
    /// Encrypt Secrets and the CA's key, in the store and in backups, with the 32 bytes in this file
    #[arg(long, value_name = "FILE")]
    secrets_key_file: Option<PathBuf>,
    /// While the key is being replaced: the other key, which is only used to decrypt
    #[arg(long, value_name = "FILE", requires = "secrets_key_file")]
    spare_secrets_key_file: Option<PathBuf>,
    #[command(flatten)]
    member: MemberFlags,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Several controllers")]
#[group(conflicts_with = "etcd")]
struct MemberFlags {
    /// Run an etcd member, and move the embedded store's records into it, so that other controllers can join
    #[arg(long, conflicts_with = "join")]
    cluster_init: bool,
    /// Add this controller, with an etcd member, to the cluster of that one
    #[arg(long, value_name = "URL", requires = "token_file")]
    join: Option<String>,
    /// For --join: a token from `berth token create NAME --role controller`. It is read only until the join is done
    #[arg(long, value_name = "FILE", requires = "join")]
    token_file: Option<PathBuf>,
    /// What `berth get controllers` calls this one [default: made from --advertise]
    #[arg(long)]
    name: Option<String>,
    /// The etcd to run, 3.4 or later [default: that on the PATH]
    #[arg(long, value_name = "FILE")]
    etcd_program: Option<PathBuf>,
    /// Where the member listens for this controller, on loopback [default: the port after that of --listen]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    etcd_client_port: Option<u16>,
    /// Where the member listens for the others [default: two after that of --listen]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    etcd_peer_port: Option<u16>,
}

impl From<MemberFlags> for member::Options {
    fn from(flags: MemberFlags) -> Self {
        let join = flags.join.zip(flags.token_file).map(|(server, token_file)| Origin::Join { server, token_file });
        Self {
            origin: join.or(flags.cluster_init.then_some(Origin::Init)),
            program: flags.etcd_program,
            name: flags.name,
            client_port: flags.etcd_client_port,
            peer_port: flags.etcd_peer_port,
        }
    }
}

pub fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.replacen("localhost:", "127.0.0.1:", 1);
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text };
    text.parse().map_err(|_| "write an IP address and a port, like 127.0.0.1:7443 or [::]:7443")
}

fn advertised_address(text: &str) -> Result<String, &'static str> {
    let address =
        text.parse::<http::uri::Authority>().ok().filter(|address| address.port_u16().is_some_and(|port| port > 0));
    let usable =
        address.is_some_and(|address| !["", "0.0.0.0", "[::]"].contains(&address.host())) && !text.contains('@');
    usable.then(|| text.to_owned()).ok_or("write a host that others can reach and a port, like 10.0.0.1:7443")
}

fn node_timeout(text: &str) -> Result<Span, String> {
    let span: Span = text.parse()?;
    (span.0 >= Duration::from_millis(100)).then_some(span).ok_or_else(|| "the least is 100ms".into())
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let [key, spare_key] = [&options.secrets_key_file, &options.spare_secrets_key_file]
        .map(|file| file.as_deref().map(Key::read).transpose());
    let spare_key = spare_key?;
    let setup = Setup {
        data_dir: options.backend.data_dir.clone().context("a controller needs --data-dir")?,
        secrets_key: key?.map(|key| key.with_spare(spare_key)),
        location: options.backend.location()?,
        listen: options.listen,
        member: options.member.into(),
        advertise: options.advertise,
        other_hosts: options.tls_san,
        node_timeout: options.node_timeout,
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut told_to_stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let mut running = tokio::select! {
        started = controller::start(setup) => started?,
        () = told_to_stop() => return Ok(()),
    };
    tracing::info!("serving on https://{}; the kubeconfig is {}", running.address, running.kubeconfig.display());
    systemd::say_ready();
    let outcome = tokio::select! {
        error = running.wait() => Err(error),
        () = told_to_stop() => Ok(()),
    };
    running.stop().await;
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_others_can_dial_is_advertised() {
        for good in ["10.0.0.1:7443", "[fd00::1]:7443", "c1.example:443"] {
            assert_eq!(advertised_address(good).as_deref(), Ok(good));
        }
        for bad in ["c1", "c1:0", ":7443", "0.0.0.0:7443", "[::]:7443", "https://c1:7443", "me@c1:7443"] {
            assert!(advertised_address(bad).is_err(), "{bad}");
        }
    }
}
