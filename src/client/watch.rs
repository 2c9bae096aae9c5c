//! A list, and then its changes, across broken connections and lost history.

use std::time::Duration;

use bytes::BytesMut;
use futures::StreamExt;
use futures::stream::BoxStream;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{Call, Client, Download, Error, Result, Status};
use crate::api::backoff;

/// How long a watch keeps trying to reach a controller, once its first list has succeeded.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_LINE_BYTES: usize = 16 << 20;

pub enum Update {
    /// The whole list, which replaces all that came before. It comes first, and again if history was lost.
    Listed(Value),
    Changed(Value),
    Deleted(Value),
}

/// Ends only after an error.
pub type Watch = BoxStream<'static, Result<Update>>;

impl Client {
    /// Follows what the list call `list` returns.
    pub fn watch(&self, list: Call) -> Watch {
        let watcher = Watcher { client: self.clone(), list, state: State::Unlisted, has_listed: false };
        futures::stream::try_unfold(watcher, |mut watcher| async { Ok(Some((watcher.next().await?, watcher))) }).boxed()
    }
}

struct Watcher {
    client: Client,
    list: Call,
    state: State,
    has_listed: bool,
}

enum State {
    Unlisted,
    Disconnected { version: String },
    Watching { version: String, download: Download, unread: BytesMut },
}

#[derive(Deserialize)]
struct Line {
    r#type: String,
    object: Value,
}

impl Watcher {
    async fn next(&mut self) -> Result<Update> {
        let mut failures = 0;
        let mut failing_since = None;
        loop {
            let error = match self.step().await {
                Ok(Some(update)) => return Ok(update),
                Ok(None) => {
                    failing_since = None;
                    continue;
                }
                Err(error) => error,
            };
            let is_expired = error.code() == Some(410);
            let is_patient = failing_since.get_or_insert_with(Instant::now).elapsed() < RECONNECT_TIMEOUT;
            if !(self.has_listed && is_patient && (is_expired || error.is_transient())) {
                return Err(error);
            }
            match &mut self.state {
                _ if is_expired => self.state = State::Unlisted,
                State::Watching { version, .. } => {
                    self.state = State::Disconnected { version: std::mem::take(version) }
                }
                _ => {}
            }
            failures += 1;
            sleep(backoff(failures, Duration::from_millis(20), Duration::from_secs(1))).await;
        }
    }

    async fn step(&mut self) -> Result<Option<Update>> {
        match &mut self.state {
            State::Unlisted => {
                let list: Value = self.client.json(self.list.clone()).await?;
                self.state = State::Disconnected { version: version_of(&list).unwrap_or_default() };
                self.has_listed = true;
                Ok(Some(Update::Listed(list)))
            }
            State::Disconnected { version } => {
                let call = self.list.clone().with("watch", true).with("allowWatchBookmarks", true);
                let download = self.client.stream(call.with("resourceVersion", &version)).await?;
                self.state = State::Watching { version: std::mem::take(version), download, unread: BytesMut::new() };
                Ok(None)
            }
            State::Watching { version, download, unread } => {
                let Line { r#type, object } = serde_json::from_slice(&next_line(download, unread).await?)?;
                if let Some(newer) = version_of(&object) {
                    *version = newer;
                }
                match r#type.as_str() {
                    "ADDED" | "MODIFIED" => Ok(Some(Update::Changed(object))),
                    "DELETED" => Ok(Some(Update::Deleted(object))),
                    "ERROR" => Err(Status::deserialize(object)?.into()),
                    _ => Ok(None),
                }
            }
        }
    }
}

async fn next_line(download: &mut Download, unread: &mut BytesMut) -> Result<BytesMut> {
    loop {
        if let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            return Ok(unread.split_to(end + 1));
        }
        if unread.len() > MAX_LINE_BYTES {
            return Err(Error::Unreadable("a watch sent a line of over 16 MiB".into()));
        }
        unread.extend_from_slice(&download.chunk().await?.ok_or_else(|| Error::Interrupted("the watch ended".into()))?);
    }
}

/// The resource version of a record, a list or a table.
fn version_of(object: &Value) -> Option<String> {
    let versions = [object, &object["rows"][0]["object"]].map(|object| object["metadata"]["resourceVersion"].as_str());
    versions.into_iter().flatten().find(|version| !version.is_empty()).map(String::from)
}
