//! Follows one run of a plugin instance: connects when its socket opens, probes it, and reports each change.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::context::Context;
use super::decide::{Health, TaskNews, TaskRef};
use super::inputs::Input;
use super::redacted_plugin::{PluginSecrets, RedactedPlugin};
use crate::api::{AllocationOrder, CallError, PluginSpec, PluginType, StorageNodeId, backoff};
use crate::csi::{Connection, Plugin};
use crate::redact::Redactor;

/// An instance that is not healthy is asked again soon, whatever its `probeInterval`.
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_millis(500);
/// How long the first connection may take before the instance is reported as failing.
const FIRST_CONNECTION: Duration = Duration::from_secs(1);

/// How often a healthy node instance is asked again for its id and its topology, which an operator may have corrected.
const FINGERPRINT_INTERVAL: Duration = Duration::from_secs(15);

type Slot = Arc<Mutex<Option<Arc<dyn Plugin>>>>;

/// The handle through which the agent's loop uses a monitor.
pub(super) struct Instance {
    connection: Slot,
    settings: watch::Sender<PluginSpec>,
}

impl Instance {
    pub fn connection(&self) -> Option<Arc<dyn Plugin>> {
        self.connection.lock().clone()
    }

    pub fn retune(&self, order: &AllocationOrder) {
        self.settings.send_replace(settings_of(order));
    }
}

fn settings_of(order: &AllocationOrder) -> PluginSpec {
    order.plugin.as_deref().cloned().unwrap_or_default()
}

pub(super) struct Monitor {
    context: Context,
    task: TaskRef,
    role: PluginType,
    connection: Slot,
    settings: watch::Receiver<PluginSpec>,
    secrets: Arc<PluginSecrets>,
    told: Option<Health>,
    fingerprinted: Instant,
}

pub(super) fn new(context: Context, task: TaskRef, role: PluginType, order: &AllocationOrder) -> (Instance, Monitor) {
    let ((sender, settings), connection) = (watch::channel(settings_of(order)), Slot::default());
    let instance = Instance { connection: connection.clone(), settings: sender };
    let secrets = Arc::new(PluginSecrets::new(own_secrets(order)));
    (
        instance,
        Monitor { context, task, role, connection, settings, secrets, told: None, fingerprinted: Instant::now() },
    )
}

/// Collects the secrets that the allocation's tasks get as variables and files.
fn own_secrets(order: &AllocationOrder) -> Redactor {
    let mut redactor = Redactor::default();
    for task in order.spec.tasks.iter() {
        let in_env = task.secret_env.values().map(|source| (&source.secret, &source.key));
        let in_files = task.files.iter().filter_map(|file| file.secret.as_ref().zip(file.key.as_ref()));
        for (name, key) in in_env.chain(in_files) {
            if let Some(value) = order.secrets.get(name).and_then(|data| data.get(key)) {
                redactor.add(value.expose());
            }
        }
    }
    redactor
}

impl Monitor {
    pub async fn run(mut self) {
        let mut drops = 0;
        loop {
            let Connection { plugin, closed } = self.connect().await;
            let plugin: Arc<dyn Plugin> = Arc::new(RedactedPlugin { plugin, secrets: self.secrets.clone() });
            let connected = Instant::now();
            *self.connection.lock() = Some(plugin.clone());
            tokio::select! {
                biased;
                () = closed => {}
                () = self.keep_probing(&*plugin) => return,
            }
            *self.connection.lock() = None;
            self.tell(Health::Failing("the connection to the plugin has dropped".into())).await;
            // A socket that accepts and hangs up must not make this spin.
            drops = if connected.elapsed() > LONGEST_RETRY { 1 } else { u32::saturating_add(drops, 1) };
            sleep_until(connected + backoff(drops, FIRST_RETRY, LONGEST_RETRY)).await;
        }
    }

    async fn connect(&mut self) -> Connection {
        let connector = self.context.parts.connector.clone();
        let socket = self.context.config.layout.socket(self.task.allocation);
        let mut connecting = connector.connect(&socket);
        tokio::select! {
            biased;
            connection = &mut connecting => return connection,
            () = sleep(FIRST_CONNECTION), if self.told.is_none() => {}
        }
        self.tell(Health::Failing("nothing listens on the plugin's socket, CSI_ENDPOINT".into())).await;
        connecting.await
    }

    /// Returns only if the agent's loop has dropped its [`Instance`].
    async fn keep_probing(&mut self, plugin: &dyn Plugin) {
        let mut failures = 0;
        loop {
            let settings = self.settings.borrow_and_update().clone();
            let mut changes = self.settings.clone();
            let round = async {
                let health = self.probe(plugin, &settings).await;
                failures = if matches!(health, Health::Healthy(_)) { 0 } else { u32::saturating_add(failures, 1) };
                self.tell(health).await;
                let interval = settings.probe_interval.0.max(FIRST_RETRY);
                sleep(if failures == 0 { interval } else { backoff(failures, FIRST_RETRY, LONGEST_RETRY) }).await;
            };
            tokio::select! {
                biased;
                changed = changes.changed() => if changed.is_err() { return },
                () = round => {}
            }
        }
    }

    async fn probe(&mut self, plugin: &dyn Plugin, settings: &PluginSpec) -> Health {
        let failing = |what: &str, error: CallError| Health::Failing(format!("{what} failed: {error}"));
        match plugin.probe(settings.timeouts.probe).await {
            Err(error) => return failing("Probe", error),
            Ok(false) => return Health::NotReady,
            Ok(true) => {}
        }
        let known = self.told.clone().filter(|told| matches!(told, Health::Healthy(_)));
        let is_due = self.role.serves_node() && self.fingerprinted.elapsed() >= FINGERPRINT_INTERVAL;
        if let Some(known) = known.clone().filter(|_| !is_due) {
            return known;
        }
        self.fingerprinted = Instant::now();
        match plugin.fingerprint(self.role, settings.timeouts.probe).await {
            // The answer may come from a cloud's metadata service, whose hiccups say nothing of the plugin.
            Err(error) => {
                known.unwrap_or_else(|| failing(&format!("asking what this {} plugin can do", self.role), error))
            }
            Ok(mut fingerprint) => {
                if let Some(node) = fingerprint.node.as_mut().filter(|node| node.id.is_empty()) {
                    node.id = StorageNodeId::new(self.context.config.name.clone());
                }
                Health::Healthy(fingerprint)
            }
        }
    }

    async fn tell(&mut self, health: Health) {
        if self.told.as_ref() != Some(&health) {
            self.context.inbox.tell(Input::Task(self.task, TaskNews::Plugin(health.clone()))).await;
            self.told = Some(health);
        }
    }
}
