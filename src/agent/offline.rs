//! Keeps the kit for `startOffline` on disk, and uses it when no leader answers.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tracing::{error, warn};

use super::context::Context;
use super::decide::{NodeState, OfflineKit};

const FORMAT: u32 = 1;
/// A leader that can be reached has answered by then, and its word is better than the kit's.
const WAIT_FOR_LEADER: Duration = Duration::from_secs(10);
/// Tasks wait this long for their kit to be on disk. A slower write goes on beside them.
const WAIT_FOR_DISK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    #[serde(flatten)]
    kit: OfflineKit,
}

pub(super) struct Offline {
    context: Context,
    /// What the disk holds, or is being given. Absent if that is not known.
    kit: Option<OfflineKit>,
    writing: Option<JoinHandle<io::Result<()>>>,
    /// When to compare the kit with the orders.
    save_at: Option<Instant>,
    /// When to stop waiting for a leader.
    start_at: Option<Instant>,
}

impl Offline {
    pub async fn open(context: Context) -> Self {
        let read = context.parts.host.read_offline_kit().await.map_err(|error| error.to_string());
        let kit = read.and_then(|bytes| parse(&bytes));
        let kit =
            kit.inspect_err(|why| error!("cannot read the file `offline`, so nothing starts without a leader: {why}"));
        Self { context, kit: kit.ok(), writing: None, save_at: None, start_at: Some(Instant::now() + WAIT_FOR_LEADER) }
    }

    pub fn note_orders(&mut self) {
        self.save_at = Some(Instant::now());
    }

    /// A leader was there a moment ago, so the wait for one begins again.
    pub fn note_leader(&mut self) {
        self.start_at.iter_mut().for_each(|at| *at = Instant::now() + WAIT_FOR_LEADER);
    }

    pub fn next_due(&self, is_linked: bool) -> Option<Instant> {
        self.save_at.into_iter().chain(self.start_at.filter(|_| !is_linked)).min()
    }

    pub async fn tend(&mut self, node: &mut NodeState, is_linked: bool) {
        let now = Instant::now();
        if self.start_at.take_if(|at| node.has_heard() || !is_linked && now >= *at).is_some() && !node.has_heard() {
            for line in node.start_offline(&self.kit.clone().unwrap_or_default()) {
                warn!(node = %self.context.config.name, "{line}");
            }
        }
        if self.save_at.take_if(|at| now >= *at).is_some() && !self.save(node).await {
            self.save_at = Some(Instant::now() + RETRY);
        }
    }

    /// Returns whether the disk has what it should. One write at a time is under way, so none lands on top of a later one.
    async fn save(&mut self, node: &NodeState) -> bool {
        if !self.finish_write(Duration::ZERO).await {
            return false;
        }
        let Some(kit) = node.offline_kit().filter(|kit| self.kit.as_ref() != Some(kit)) else { return true };
        let stored = Stored { format: FORMAT, kit: self.kit.insert(kit).clone() };
        let host = self.context.parts.host.clone();
        self.writing = Some(tokio::spawn(async move {
            let bytes = if stored.kit == OfflineKit::default() { Vec::new() } else { serde_json::to_vec(&stored)? };
            host.replace_offline_kit(bytes).await
        }));
        self.finish_write(WAIT_FOR_DISK).await && self.kit.is_some()
    }

    /// Returns whether no write is under way any more.
    async fn finish_write(&mut self, patience: Duration) -> bool {
        let Some(writing) = &mut self.writing else { return true };
        let Ok(ended) = timeout(patience, writing).await else { return false };
        self.writing = None;
        if let Err(error) = ended.unwrap_or_else(|crash| Err(crash.into())) {
            error!(node = %self.context.config.name, "cannot write the file `offline`, which startOffline needs: {error}");
            self.kit = None;
        }
        true
    }
}

/// serde's own error could quote a secret.
fn parse(bytes: &[u8]) -> Result<OfflineKit, String> {
    if bytes.is_empty() {
        return Ok(OfflineKit::default());
    }
    match crate::link::encoding::decode(bytes) {
        Ok(Stored { format: FORMAT, kit }) => Ok(kit),
        _ => Err("it is damaged, or of a newer release; the next leader's orders replace it".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_kit_of_format_1_is_read_whole_and_a_damaged_one_is_not_quoted() {
        let text = include_str!("format-1.offline");
        let kit = parse(text.as_bytes()).unwrap();
        let stored: serde_json::Value = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::json!(super::Stored { format: 1, kit }), stored);
        for damaged in [
            text.replace("\"format\":1", "\"format\":2"),
            text.replace("{\"password\":\"swordfish\"}", "\"swordfish\""),
        ] {
            assert!(!parse(damaged.as_bytes()).unwrap_err().contains("swordfish"));
        }
    }
}
