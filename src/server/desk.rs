//! The leader's desk for workers. A worker shows the ticket that its agent gave it, and gets only what its assignment
//! needs.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::error::{ApiError, Result};
use super::work;
use crate::api::{Allocation, Assignment, Key, Uid, limits};
use crate::cache::Cluster;
use crate::link::desk::{ASK_HEADER, DESK_PATH, LIVE_HEADER, MEETING_TIME, WORKER_HEADER};
use crate::link::{Hub, LEADER_HEADER, TICKET_HEADER};
use crate::store::{Store, backup};

pub struct Desk {
    cluster: Arc<Cluster>,
    hub: Arc<Hub>,
    store: Arc<dyn Store>,
    /// Those that wait for their peer: at most one sender or receiver of each Transfer.
    waiting: Mutex<HashMap<(Uid, End), Waiting>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum End {
    Sender,
    Receiver,
}

/// What one end brings to a meeting.
struct Party {
    ask: Option<HeaderValue>,
    /// For a sender, whether it is live. For a receiver, what it insists on.
    is_live: Option<bool>,
    body: Incoming,
}

struct Waiting {
    party: Party,
    reply: oneshot::Sender<Party>,
}

impl Desk {
    /// `store` must be the back end without its decrypting wrapper, as for any backup of the records.
    pub fn new(cluster: Arc<Cluster>, hub: Arc<Hub>, store: Arc<dyn Store>) -> Self {
        Self { cluster, hub, store, waiting: Mutex::default() }
    }

    /// `on_welcome` runs if the caller is a worker.
    pub async fn serve(&self, request: Request<Incoming>, on_welcome: impl FnOnce()) -> Result<Response> {
        if let Some(leader) = self.hub.leader_elsewhere().await {
            return Ok(([(LEADER_HEADER, leader)], ApiError::unavailable("another controller leads")).into_response());
        }
        let worker =
            self.identify(&request).ok_or_else(|| ApiError::forbidden("this is for the workers of linked nodes"))?;
        on_welcome();
        match (request.uri().path().strip_prefix(DESK_PATH), worker.assignment().filter(|_| worker.is_wanted())) {
            (Some("hello"), _) => Ok(().into_response()),
            (Some("report"), _) => {
                let body = axum::body::to_bytes(Body::new(request.into_body()), limits::REPORT_BYTES);
                let body = timeout(limits::REQUEST_TIME, body)
                    .await
                    .map_err(ApiError::too_slow)?
                    .map_err(ApiError::too_large)?;
                let report = serde_json::from_slice(&body).map_err(ApiError::bad_request)?;
                work::store_report(&self.cluster, &worker, report).await.map(IntoResponse::into_response)
            }
            (Some("meet"), Some(Assignment::Send { transfer, is_live })) => Ok(self
                .meet(*transfer, End::Sender, Party { ask: None, is_live: Some(*is_live), body: request.into_body() })
                .await),
            (Some("meet"), Some(Assignment::Receive { transfer })) => {
                let ask = request.headers().get(ASK_HEADER).cloned();
                let is_live = request.headers().get(LIVE_HEADER).map(|value| value != "false");
                Ok(self.meet(*transfer, End::Receiver, Party { ask, is_live, body: request.into_body() }).await)
            }
            (Some("records"), Some(Assignment::Upkeep(upkeep))) if upkeep.saves_records => {
                Ok(Body::from_stream(backup::take(&*self.store, "")).into_response())
            }
            _ => Err(ApiError::forbidden("this worker's assignment does not need that")),
        }
    }

    fn identify(&self, request: &Request<Incoming>) -> Option<Arc<Allocation>> {
        let header = |name| request.headers().get(name)?.to_str().ok();
        let key: Key = header(WORKER_HEADER)?.parse().ok()?;
        let worker = self.cluster.view().allocations.get(&key).filter(|found| found.is_worker())?.clone();
        self.hub.is_ticket_of(&worker.spec.node, worker.uid(), header(TICKET_HEADER)?).then_some(worker)
    }

    /// Answers each end with the other's request body, so that the data is relayed unread and never piles up here.
    async fn meet(&self, transfer: Uid, end: End, own: Party) -> Response {
        let other_end = if end == End::Sender { End::Receiver } else { End::Sender };
        let (reply, peer) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            waiting.retain(|_, earlier| !earlier.reply.is_closed());
            match waiting.remove(&(transfer, other_end)) {
                Some(Waiting { party, reply })
                    if party.is_live.zip(own.is_live).is_none_or(|(one, other)| one == other) =>
                {
                    return reply.send(own).map_or_else(|_| StatusCode::NO_CONTENT.into_response(), |()| answer(party));
                }
                // The sender has changed in the middle of the receiver's round, which must begin again.
                Some(sender) if end == End::Receiver => {
                    waiting.insert((transfer, other_end), sender);
                    return StatusCode::NO_CONTENT.into_response();
                }
                _ => waiting.insert((transfer, end), Waiting { party: own, reply }),
            };
        }
        match timeout(MEETING_TIME, peer).await {
            Ok(Ok(peer)) => answer(peer),
            _ => StatusCode::NO_CONTENT.into_response(),
        }
    }
}

fn answer(peer: Party) -> Response {
    let mut response = Body::new(peer.body).into_response();
    let is_live = peer.is_live.map(|is_live| HeaderValue::from_static(if is_live { "true" } else { "false" }));
    for (name, value) in [(ASK_HEADER, peer.ask), (LIVE_HEADER, is_live)] {
        response.headers_mut().extend(value.map(|value| (http::HeaderName::from_static(name), value)));
    }
    response
}
