//! Watches the cluster, and sends each open page first every row and then each change.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Notify, broadcast};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::BroadcastStream;

use super::rows::{SHOWN, id_of, row};
use crate::api::Kind;
use crate::client::{self, Call, Client, Query, Update, decode, items};

/// A page that falls this many messages behind is cut off, and starts afresh.
const BACKLOG: usize = 64;
const MAX_BATCH: usize = 10_000;
/// The shortest time between two messages. Changes that come faster share a message.
const PACE: Duration = Duration::from_millis(40);
/// How often the cluster is asked whether it still answers, while a page is open. A watch cannot show that, because it
/// reconnects silently.
const PULSE: Duration = Duration::from_secs(3);

#[derive(Default, Serialize)]
struct Message<'a> {
    /// If set, `put` holds every row, and replaces what the page had.
    whole: bool,
    put: Vec<&'a RawValue>,
    gone: Vec<&'a str>,
    /// Why the rows may be out of date.
    trouble: Option<&'a str>,
}

impl Message<'_> {
    fn line(&self) -> Bytes {
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        line.push(b'\n');
        line.into()
    }
}

/// Each row by its id, serialised once for all pages.
#[derive(Default)]
struct Board {
    rows: BTreeMap<String, (Kind, Box<RawValue>)>,
    trouble: Option<String>,
}

impl Board {
    /// Applies an update, and adds the ids of the rows that it changed to `touched`.
    fn take(&mut self, kind: Kind, update: Update, touched: &mut HashSet<String>) -> client::Result<()> {
        let (records, mut gone) = match update {
            Update::Listed(list) => {
                let known = self.rows.iter().filter(|(_, row)| row.0 == kind).map(|(id, _)| id.clone());
                (items(list), known.collect())
            }
            Update::Changed(record) => (vec![record], HashSet::new()),
            Update::Deleted(record) => (Vec::new(), HashSet::from([id_of(&decode(kind, record)?.reference())])),
        };
        for record in records {
            let object = decode(kind, record)?;
            let id = id_of(&object.reference());
            let row = to_raw_value(&row(&object))?;
            gone.remove(&id);
            if self.rows.get(&id).is_none_or(|(_, old)| old.get() != row.get()) {
                self.rows.insert(id.clone(), (kind, row));
                touched.insert(id);
            }
        }
        touched.extend(gone.into_iter().filter(|id| self.rows.remove(id).is_some()));
        Ok(())
    }

    fn news<'a>(&'a self, touched: impl IntoIterator<Item = &'a String>) -> Message<'a> {
        let mut message = Message { trouble: self.trouble.as_deref(), ..Message::default() };
        for id in touched {
            match self.rows.get(id) {
                Some((_, row)) => message.put.push(row),
                None => message.gone.push(id),
            }
        }
        message
    }
}

#[derive(Clone)]
pub struct Feed {
    board: Arc<Mutex<Board>>,
    pages: broadcast::Sender<Bytes>,
    arrival: Arc<Notify>,
}

type Updates = BoxStream<'static, (Kind, client::Result<Update>)>;

impl Feed {
    /// Returns once everything is listed. The returned future keeps the feed current, and ends only on an error that is
    /// not transient.
    pub async fn open(client: &Client) -> client::Result<(Self, impl Future<Output = client::Error> + use<>)> {
        let feed = Self { board: Arc::default(), pages: broadcast::Sender::new(BACKLOG), arrival: Arc::default() };
        let updates = feed.list(client).await?;
        let own = feed.clone();
        let client = client.clone();
        Ok((feed, async move {
            tokio::select! {
                error = own.follow(&client, updates) => error,
                never = own.take_pulse(&client) => match never {},
            }
        }))
    }

    pub fn subscribe(&self) -> impl Stream<Item = Bytes> + use<> {
        let board = self.board.lock();
        let whole = Message { whole: true, ..board.news(board.rows.keys()) }.line();
        let changes = BroadcastStream::new(self.pages.subscribe()).scan((), |(), line| std::future::ready(line.ok()));
        self.arrival.notify_one();
        futures::stream::iter([whole]).chain(changes)
    }

    async fn list(&self, client: &Client) -> client::Result<Updates> {
        // A token for one namespace may not see every kind.
        let is_seen = |update: &client::Result<Update>| {
            std::future::ready(!matches!(update, Err(error) if error.code() == Some(403)))
        };
        let watch = |kind: Kind| {
            client.watch(Query::all(kind).call()).take_while(is_seen).map(move |update| (kind, update)).into_future()
        };
        let (lists, watches): (Vec<_>, Vec<_>) = futures::future::join_all(SHOWN.map(watch)).await.into_iter().unzip();
        self.take(lists.into_iter().flatten())?;
        Ok(futures::stream::select_all(watches).boxed())
    }

    fn take(&self, updates: impl IntoIterator<Item = (Kind, client::Result<Update>)>) -> client::Result<()> {
        let mut board = self.board.lock();
        let mut touched = HashSet::new();
        let outcome = updates.into_iter().try_for_each(|(kind, update)| board.take(kind, update?, &mut touched));
        if !touched.is_empty() {
            let _ = self.pages.send(board.news(&touched).line());
        }
        outcome
    }

    async fn follow(&self, client: &Client, updates: Updates) -> client::Error {
        let mut listed = Ok(updates);
        loop {
            let outcome = async {
                let mut batches = listed?.ready_chunks(MAX_BATCH);
                while let Some(batch) = batches.next().await {
                    self.take(batch)?;
                    sleep(PACE).await;
                }
                Ok::<_, client::Error>(())
            };
            match outcome.await {
                Err(error) if !error.is_transient() => return error,
                _ => sleep(Duration::from_secs(1)).await,
            }
            listed = self.list(client).await;
        }
    }

    async fn take_pulse(&self, client: &Client) -> std::convert::Infallible {
        loop {
            if self.pages.receiver_count() == 0 {
                self.arrival.notified().await;
            }
            let trouble = match timeout(2 * PULSE, client.json::<Value>(Call::get("/version"))).await {
                Ok(answer) => answer.err().map(|error| error.to_string()),
                Err(_) => Some("no controller answers".into()),
            };
            self.report(trouble);
            sleep(PULSE).await;
        }
    }

    fn report(&self, trouble: Option<String>) {
        let mut board = self.board.lock();
        if board.trouble != trouble {
            board.trouble = trouble;
            let _ = self.pages.send(board.news([]).line());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_fresh_list_touches_only_the_rows_that_differ() {
        let node = |name: &str, drain: bool| json!({"metadata": {"name": name}, "spec": {"drain": drain}});
        let list = |nodes: &[Value]| Update::Listed(json!({"items": nodes}));
        let mut board = Board::default();
        let mut touched = HashSet::new();
        board.take(Kind::Node, list(&[node("a", false), node("b", false), node("c", false)]), &mut touched).unwrap();
        touched.clear();
        board.take(Kind::Job, list(&[]), &mut touched).unwrap();
        board.take(Kind::Node, list(&[node("a", false), node("b", true)]), &mut touched).unwrap();
        let news = json!(board.news(&touched));
        assert_eq!(news["gone"], json!(["Node//c"]));
        assert_eq!(news["put"].as_array().unwrap().iter().map(|row| &row["id"]).collect::<Vec<_>>(), ["Node//b"]);
    }
}
