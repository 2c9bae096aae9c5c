//! Runs tasks as containers, through the Docker Engine API, which Podman also serves.
//!
//! The engine keeps the state, exit codes and logs. The task's folder keeps only which containers are its own.

mod bind_lines;
mod binds;
mod ending;
mod engine;
mod exec;
mod image;
mod rebuild;
mod request;
mod runs;
mod start;
mod usage;

use bollard::models::NetworkSettings;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::models::IpamConfig;
use bollard::query_parameters::{KillContainerOptions, ListContainersOptions, LogsOptions, RemoveContainerOptions};
use futures::StreamExt;
use jiff::Timestamp;
use parking_lot::Mutex;

use self::engine::{Engine, Failure, QUICK, SLOW, call, found};
use self::runs::{Record, Run};
use super::folder::{FORMAT, Stored, TaskFolder};
use super::{
    Error, Exec, ExecRequest, Image, LogOptions, LogStream, PullProgress, Result, State, TaskId, blocking, not_running,
    run_to_read,
};
use crate::api::short_digest;

/// Keeps the clean-up of an ended run from deleting the secret files that the next run has just written.
static SECRETS: Mutex<()> = Mutex::new(());

/// These keep an engine that ends every wait at once from being asked in a tight loop.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How many digits of a hash tell apart the containers that have the same title.
const NAME_DIGITS: usize = 10;

pub struct ContainerDriver {
    pub engine: Engine,
    scope: String,
}

impl ContainerDriver {
    /// The path of `tasks` distinguishes this agent's containers from those of other agents on the same engine.
    pub fn new(tasks: &Path) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, tasks.as_os_str().as_encoded_bytes());

        Self { engine: Engine::default(), scope: format!("berth-{}", hex::encode(&digest.as_ref()[..4])) }
    }

    pub async fn prepare(&self, image: &Image, report: &(dyn Fn(PullProgress) + Send + Sync)) -> Result<()> {
        image::prepare(self.engine.client().await?, image, report).await
    }

    /// Names the task among all that any agent runs on this engine.
    fn full_id(&self, id: &TaskId) -> String {
        format!("{}-{id}", self.scope)
    }

    /// The record of a task that has had no run.
    fn first_record(&self, id: &TaskId, title: Option<&str>, address: IpAddr) -> Record {
        let full_id = self.full_id(id);
        let name = match title {
            Some(title) => format!("{title}_{}", short_digest(&full_id, NAME_DIGITS)),
            None => full_id,
        };
        Record { format: FORMAT, name, run: 0, started_micros: 0, starting: false, address, engine: None }
    }

    /// Fails if a different engine answers now and does not know the container, as when Podman answers while Docker is
    /// down. Such an engine cannot tell whether the container is gone.
    async fn check_engine(&self, folder: &TaskFolder, record: &Record) -> Result<()> {
        let docker = self.engine.client().await?;
        let (Some(then), Some(now)) = (record.engine.as_deref(), self.engine.address()) else { return Ok(()) };
        let has_run = record.run > 0 || record.starting;
        if then == now || !has_run || !list_runs(docker, record).await?.is_empty() {
            return Ok(());
        }
        Err(Error::Unreadable(format!(
            "its container was started by the engine at {then}, and the engine at {now} does not know it; restart the \
             agent with DOCKER_HOST={then}, or, if that engine is gone for good, delete {:?}",
            folder.container_record()
        )))
    }

    async fn latest(&self, folder: &TaskFolder) -> Result<Option<(Record, Run)>> {
        let Some(record) = load(folder).await? else { return Ok(None) };
        self.check_engine(folder, &record).await?;
        Ok(record.latest(self.engine.client().await?).await?.map(|run| (record, run)))
    }

    async fn running(&self, folder: &TaskFolder) -> Result<(Record, Run)> {
        self.latest(folder).await?.filter(|(_, run)| run.is_running()).ok_or_else(not_running)
    }

    pub async fn inspect(&self, folder: &TaskFolder) -> Result<State> {
        let Some((_, run)) = self.latest(folder).await? else { return Ok(State::Absent) };
        self.explained(&run).await
    }

    async fn explained(&self, run: &Run) -> Result<State> {
        ending::explained(self.engine.client().await?, self.engine.brand().await?, run).await
    }

    pub async fn wait(&self, folder: &TaskFolder) -> Result<State> {
        let mut pause = Duration::ZERO;
        loop {
            let seen = Timestamp::now();
            let Some((record, run)) = self.latest(folder).await? else { return Ok(State::Absent) };
            if !run.is_running() {
                let folder = folder.clone();
                // A stop or removal tries again, and reports a failure.
                let _ = blocking(move || {
                    let _turn = SECRETS.lock();
                    let is_current = !record.starting && Record::load(&folder)? == Some(record);
                    if is_current { folder.remove_secrets() } else { Ok(()) }
                })
                .await;
                return self.explained(&run).await;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            // However this wait ends, the next inspection shows whether the container or the engine has gone.
            ending::await_end(self.engine.client().await?, self.engine.brand().await?, &run, seen).await;
        }
    }

    pub async fn stop(&self, folder: &TaskFolder, grace: Duration) -> Result<State> {
        let Some(record) = load(folder).await? else { return Ok(State::Absent) };
        self.check_engine(folder, &record).await?;
        let docker = self.engine.client().await?;
        let latest = record.latest(docker).await?;
        // A start that got no answer could otherwise still take effect.
        if record.starting && latest.as_ref().is_none_or(|run| run.number == record.run) {
            remove_containers(docker, &record, |run| run > record.run).await?;
        }
        if let Some(run) = latest.filter(Run::is_running) {
            let config = run.details.config.unwrap_or_default();
            let labelled = config.labels.and_then(|mut labels| labels.remove(request::SIGNAL_LABEL));
            let signal = labelled.or(config.stop_signal).filter(|signal| !signal.is_empty());
            kill(docker, &run.container, signal.as_deref().unwrap_or("SIGTERM")).await?;
            match tokio::time::timeout(grace, self.wait(folder)).await {
                Ok(state) => drop(state?),
                Err(_) => kill(docker, &run.container, "SIGKILL").await?,
            }
        }
        let state = self.wait(folder).await?;
        let folder = folder.clone();
        blocking(move || binds::release(&folder).and(folder.remove_secrets())).await?;
        Ok(state)
    }

    /// Clears what the task's finished runs hold outside its folder.
    pub async fn release(&self, folder: &TaskFolder) -> Result<()> {
        if let Some(record) = load(folder).await? {
            remove_containers(self.engine.client().await?, &record, |_| true).await?;
        }
        let folder = folder.clone();
        blocking(move || binds::release(&folder)).await
    }

    pub async fn logs(&self, folder: &TaskFolder, options: LogOptions) -> Result<LogStream> {
        let latest = self.latest(folder).await?;
        let number = run_to_read(latest.as_ref().map(|(_, run)| run.number), options)?;
        let container = latest.ok_or_else(not_running)?.0.container(number);
        let tail = options.tail.map_or("all".into(), |lines| lines.min(i32::MAX as u64).to_string());
        let query = LogsOptions { follow: options.follow, stdout: true, stderr: true, tail, ..LogsOptions::default() };
        let chunks = self.engine.client().await?.logs(&container, Some(query));
        let failed = |error: ApiError| Failure::from(error).during("read the log");
        Ok(chunks.map(move |chunk| chunk.map(bollard::container::LogOutput::into_bytes).map_err(failed)).boxed())
    }

    pub async fn exec(&self, folder: &TaskFolder, request: ExecRequest) -> Result<Exec> {
        let (_, run) = self.running(folder).await?;
        exec::exec(self.engine.client().await?, &run.container, request).await
    }

    /// Prefers the container's own address, because the engine accepts connections on a published
    /// port even if the task is not listening.
    pub async fn check_address(&self, folder: &TaskFolder, port: u16) -> Result<SocketAddr> {
        let (record, run) = self.running(folder).await?;
        if run.details.host_config.is_some_and(|config| config.network_mode.as_deref() == Some("host")) {
            return Ok(SocketAddr::new(record.address, port));
        }
        address_of(run.details.network_settings.unwrap_or_default(), record.address, port).ok_or_else(|| {
            Error::Failed(format!("the container has no address of its own; add {port} to the task's `ports`"))
        })
    }

    pub async fn gateway(&self) -> Result<Option<IpAddr>> {
        let bridge = found(call(QUICK, self.engine.client().await?.inspect_network("bridge", None)).await);
        let bridge = bridge.map_err(|failure| failure.during("inspect the bridge network"))?;
        let ranges = bridge.and_then(|bridge| bridge.ipam?.config).unwrap_or_default();
        Ok(ranges.iter().find_map(gateway_of).map(IpAddr::from))
    }
}

/// Where a container's port is reached. Any other port of the node belongs to someone else.
fn address_of(network: NetworkSettings, node: IpAddr, port: u16) -> Option<SocketAddr> {
    let networks = network.networks.unwrap_or_default();
    let own = networks.values().find_map(|end| end.ip_address.as_ref()?.parse().ok());
    let published = || {
        let binding = network.ports.as_ref()?.get(&format!("{port}/tcp"))?.as_ref()?.first()?;
        let bound = binding.host_ip.as_ref().and_then(|ip| ip.parse::<IpAddr>().ok()).filter(|ip| !ip.is_unspecified());
        Some(SocketAddr::new(bound.unwrap_or(node), binding.host_port.as_ref()?.parse().ok()?))
    };
    own.map(|own| SocketAddr::new(own, port)).or_else(published)
}

/// Docker leaves the gateway out until its first restart, and uses the subnet's first address.
fn gateway_of(range: &IpamConfig) -> Option<Ipv4Addr> {
    range.gateway.as_ref().and_then(|gateway| gateway.parse().ok()).or_else(|| {
        let subnet: Ipv4Addr = range.subnet.as_ref()?.split_once('/')?.0.parse().ok()?;
        Some(Ipv4Addr::from_bits(subnet.to_bits() | 1))
    })
}

/// Whether the task has a record that can be read. Blocks.
pub fn read_record(folder: &TaskFolder) -> Result<Stored<()>> {
    Ok(Record::read(folder)?.map(drop))
}

async fn load(folder: &TaskFolder) -> Result<Option<Record>> {
    let folder = folder.clone();
    blocking(move || Record::load(&folder)).await
}

async fn kill(docker: &Docker, container: &str, signal: &str) -> Result<()> {
    match call(SLOW, docker.kill_container(container, Some(KillContainerOptions { signal: signal.into() }))).await {
        Err(failure) if !matches!(failure.status, Some(404 | 409)) => {
            // Engines word "it has just ended" in several ways.
            let details = runs::inspect(docker, container).await.ok();
            let has_ended = details.and_then(|details| details.state?.running) == Some(false);
            if has_ended { Ok(()) } else { Err(failure.during("signal the container")) }
        }
        _ => Ok(()),
    }
}

/// The numbers of the runs of which the engine has a container.
async fn list_runs(docker: &Docker, record: &Record) -> Result<Vec<u64>> {
    let names = list_labelled(docker, request::TASK_LABEL, &record.name).await?;
    Ok(names.iter().filter_map(|name| name.rsplit_once('-')?.1.parse().ok()).collect())
}

/// The names of the containers that have this value under the label.
async fn list_labelled(docker: &Docker, label: &str, value: &str) -> Result<Vec<String>> {
    let filters = [("label".to_string(), vec![format!("{label}={value}")])].into();
    let query = ListContainersOptions { all: true, filters: Some(filters), ..ListContainersOptions::default() };
    let containers = call(QUICK, async { runs::with_known_states(docker.list_containers(Some(query)).await) });
    let containers = containers.await.map_err(|failure| failure.during("list the task's containers"))?;
    let name = |names: Vec<String>| Some(names.first()?.trim_start_matches('/').to_owned());
    Ok(containers.into_iter().filter_map(|container| name(container.names?)).collect())
}

/// Deletes the containers of the runs that `unwanted` picks, with the anonymous volumes that their image declared.
async fn remove_containers(docker: &Docker, record: &Record, unwanted: impl Fn(u64) -> bool) -> Result<()> {
    let failed = |failure: Failure| failure.during("delete an old container");
    for run in list_runs(docker, record).await? {
        if unwanted(run) {
            let options = RemoveContainerOptions { force: true, v: true, link: false };
            found(call(SLOW, docker.remove_container(&record.container(run), Some(options))).await).map_err(failed)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_an_address_of_its_own_only_a_published_port_is_reached() {
        let network = serde_json::json!({"Ports": {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": "8080"}]}});
        let reach = |port| address_of(serde_json::from_value(network.clone()).unwrap(), [10, 0, 0, 1].into(), port);
        assert_eq!((reach(80), reach(22)), (Some(([127, 0, 0, 1], 8080).into()), None));
    }
}
