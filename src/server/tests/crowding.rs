//! Clients that begin a request and never finish it, or never read its reply.

use std::convert::Infallible;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::task::JoinSet;

use super::*;
use crate::api::limits;
use crate::server::reply::SendWithin;

/// Starts requests that each send `bytes` of a body and then nothing, with one of two tokens. The clock is paused, so
/// the sleep ends once all of them wait.
async fn stall(api: &Api, requests: usize, bytes: usize) -> JoinSet<Response> {
    let mut stalled = JoinSet::new();
    for n in 0..requests {
        let api = api.with_token(["one", "other"][n % 2]);
        let body = stream::iter([Ok::<_, Infallible>(vec![b' '; bytes])]).chain(stream::pending());
        stalled.spawn(async move { api.open("POST", "jobs", "", Body::from_stream(body)).await });
    }
    tokio::time::sleep(Duration::from_millis(1)).await;
    stalled
}

#[tokio::test(start_paused = true)]
async fn stalled_requests_crowd_others_out_only_until_their_deadline() {
    let api = Api::new().await;
    let stalled = stall(&api, limits::CONCURRENT_REQUESTS, 1).await;
    api.get("jobs").await.refused(429, "limit of 1024 requests");
    api.get("/healthz").await.ok();
    assert!(stalled.join_all().await.iter().all(|response| response.status() == 408));
    api.get("jobs").await.ok();
}

#[tokio::test(start_paused = true)]
async fn unfinished_bodies_take_bounded_memory_and_give_it_back() {
    let api = Api::new().await;
    let mut stalled = stall(&api, limits::CONCURRENT_BODY_BYTES >> 20, 1 << 20).await;
    api.create("jobs", "db", job()).await.refused(429, "bytes in the bodies of requests");
    api.get("jobs").await.ok();
    stalled.shutdown().await;
    api.create("jobs", "db", job()).await.ok();
}

/// Repeats a request until it is refused, and reads none of the replies.
async fn hoard(api: &Api, path: &str) -> Vec<Response> {
    let mut unread = Vec::new();
    for _ in 0..=limits::OPEN_WATCHES {
        let response = api.open("GET", path, "", Body::empty()).await;
        if response.status() == 429 {
            break;
        }
        unread.push(response);
    }
    unread
}

#[tokio::test]
async fn readers_that_stop_reading_leave_room_for_each_other_and_for_the_admin() {
    let api = Api::new().await;
    api.create("jobs", "db", job()).await.ok();
    for (path, total, seconds) in [("jobs", 1024, 60), ("jobs/db", 1024, 60), ("jobs?watch=1", 2048, 3660)] {
        let mut unread = Vec::new();
        for client in [api.read_only(), api.read_only().with_token("second"), api.read_only().with_token("third")] {
            unread.push(hoard(&client, path).await);
        }
        unread.push(hoard(&api, path).await);
        assert_eq!(unread.iter().map(Vec::len).collect::<Vec<_>>(), [total / 2, total / 4, 0, total / 4], "{path}");
        assert_eq!(unread[0][0].extensions().get::<SendWithin>().unwrap().0, Duration::from_secs(seconds));
        api.read_only().get(path).await.refused(429, "token/reader has reached its limit");
    }
}

#[tokio::test(start_paused = true)]
async fn one_tokens_unfinished_bodies_leave_room_for_anothers() {
    let api = Api::new().await;
    let mut stalled = JoinSet::new();
    for _ in 0..limits::CONCURRENT_BODY_BYTES >> 20 {
        let api = api.with_token("greedy");
        let body = stream::iter([Ok::<_, Infallible>(vec![b' '; 1 << 20])]).chain(stream::pending());
        stalled.spawn(async move { api.open("POST", "jobs", "", Body::from_stream(body)).await });
    }
    tokio::time::sleep(Duration::from_millis(1)).await;
    api.create("jobs", "db", job()).await.ok();
}
