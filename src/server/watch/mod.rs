//! Watches: one JSON event a line, resumable from a bounded history.
//!
//! It reads the view and its changes, and stays away from the store.

mod history;
mod hub;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use history::Entry;
pub use hub::Hub;
use hub::{Next, Start, Subscription};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::error::{ApiError, Result};
use super::filter::Filter;
use super::list::PIECE_BYTES;
use super::present::{Form, JSON, api_version};
use super::request::{Call, Flag};
use crate::api::{Object, Revision, limits};
use crate::cache::{Clock, Cluster};

const BOOKMARK_INTERVAL: Duration = Duration::from_secs(60);

/// What a client's resource version says that it has seen.
///
/// Unlike in Kubernetes, one revision may change several records, and a connection may break between their events.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    /// The client has seen every change of the revision, as after a list or a bookmark. It is written with a leading
    /// zero.
    After(Revision),
    /// The client has seen one record of the revision. If the revision changed several records that the watch is about,
    /// they are all sent again.
    Within(Revision),
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::After(revision) => write!(f, "0{revision}"),
            Self::Within(revision) => write!(f, "{revision}"),
        }
    }
}

fn start_of(call: &Call) -> Result<Start> {
    Ok(match (call.query.send_initial_events, call.query.resource_version.as_str()) {
        (Some(Flag(true)), _) | (None, "" | "0") => Start::Records,
        (_, "" | "0") => Start::Now,
        (_, text) => {
            let revision =
                text.parse().map_err(|_| ApiError::bad_request(format_args!("{text:?} is not a version")))?;
            Start::At(if text.starts_with('0') { Position::After(revision) } else { Position::Within(revision) })
        }
    })
}

pub async fn serve(cluster: &Cluster, hub: &Arc<Hub>, filter: Filter, call: &Call) -> Result<Response> {
    let query = &call.query;
    let start = start_of(call)?;
    let filter = Arc::new(filter);
    if query.resource_version != "0" {
        cluster.catch_up().await?;
    }
    let asked = Some(Duration::from_secs(query.timeout_seconds)).filter(|asked| !asked.is_zero());
    let stream = Stream {
        subscription: hub.subscribe(&cluster.view(), filter.clone(), start),
        form: Form::of(call, filter.target()),
        filter,
        clock: cluster.clock().clone(),
        taken: VecDeque::new(),
        marks_end_of_records: query.send_initial_events == Some(Flag(true)),
        next_bookmark: query.allow_watch_bookmarks.0.then(|| Instant::now() + BOOKMARK_INTERVAL),
        ends: Instant::now() + asked.unwrap_or(limits::WATCH_TIME).min(limits::WATCH_TIME),
        is_over: false,
    };
    let pieces = futures::stream::unfold(stream, |mut stream| async {
        Some((Ok::<_, Infallible>(stream.next_piece().await?), stream))
    });
    Ok((JSON, Body::from_stream(pieces.fuse())).into_response())
}

enum Taken {
    Record(Object),
    Change(Arc<Entry>),
}

struct Stream {
    subscription: Subscription,
    filter: Arc<Filter>,
    form: Form,
    clock: Clock,
    /// What has been taken from the hub and not yet sent.
    taken: VecDeque<Taken>,
    marks_end_of_records: bool,
    /// When the next bookmark is due, or `None` if the client wants no bookmarks.
    next_bookmark: Option<Instant>,
    ends: Instant,
    is_over: bool,
}

impl Stream {
    async fn next_piece(&mut self) -> Option<Vec<u8>> {
        let mut piece = Vec::new();
        while piece.is_empty() && !self.is_over {
            if self.taken.is_empty() {
                self.take(&mut piece).await;
            }
            while piece.len() < PIECE_BYTES
                && let Some(taken) = self.taken.pop_front()
            {
                match taken {
                    Taken::Record(object) => line("ADDED", &self.form.one(&object, self.clock.now()), &mut piece),
                    Taken::Change(entry) => {
                        if let Some((r#type, json)) = entry.event(&self.filter, self.form, self.clock.now()) {
                            line(r#type, &json, &mut piece);
                        }
                    }
                }
            }
        }
        Some(piece).filter(|piece| !piece.is_empty())
    }

    /// Takes more from the hub, writes an event about the watch itself, or waits.
    async fn take(&mut self, piece: &mut Vec<u8>) {
        let now = Instant::now();
        let next = self.subscription.next();
        // The watch does not end during its initial records. They come in key order, so a client could not resume from
        // among them.
        self.is_over = now >= self.ends && !matches!(next, Next::Records(_) | Next::EndOfRecords(_));
        match next {
            Next::Records(records) => self.taken.extend(records.into_iter().map(Taken::Record)),
            Next::Changes(changes) => self.taken.extend(changes.into_iter().map(Taken::Change)),
            Next::EndOfRecords(revision) if self.marks_end_of_records => {
                self.bookmark(revision, json!({"k8s.io/initial-events-end": "true"}), piece);
            }
            Next::EndOfRecords(_) => {}
            Next::Idle(revision) if self.next_bookmark.is_some_and(|due| now >= due.min(self.ends)) => {
                self.next_bookmark = Some(now + BOOKMARK_INTERVAL);
                self.bookmark(revision, json!({}), piece);
            }
            Next::Idle(_) => {
                let until = self.next_bookmark.unwrap_or(self.ends).min(self.ends);
                let _ = timeout_at(until, self.subscription.wake.notified()).await;
            }
            // Clients list again only if this comes as an event; after an HTTP 410, some retry for ever.
            Next::Expired => {
                let error =
                    ApiError::expired("too old resource version: the changes since then are not kept; list again");
                line("ERROR", error.status().to_string().as_bytes(), piece);
                self.is_over = true;
            }
        }
    }

    fn bookmark(&self, revision: Revision, annotations: Value, piece: &mut Vec<u8>) {
        let metadata = json!({"resourceVersion": Position::After(revision).to_string(), "annotations": annotations});
        let object =
            json!({"apiVersion": api_version(self.filter.kind), "kind": self.filter.kind, "metadata": metadata});
        line("BOOKMARK", object.to_string().as_bytes(), piece);
    }
}

fn line(r#type: &str, object: &[u8], piece: &mut Vec<u8>) {
    for part in [br#"{"type":""#, r#type.as_bytes(), br#"","object":"#, object, b"}\n"] {
        piece.extend_from_slice(part);
    }
}
