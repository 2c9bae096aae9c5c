//! Clients that begin a request and never finish it.

use std::convert::Infallible;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::task::JoinSet;

use super::*;

/// Each sends `bytes` of a body and then nothing. The clock is paused, so the sleep ends once all of them wait.
async fn stall(api: &Api, requests: usize, bytes: usize) -> JoinSet<Response> {
    let mut stalled = JoinSet::new();
    for _ in 0..requests {
        let (api, body) =
            (api.clone(), stream::iter([Ok::<_, Infallible>(vec![b' '; bytes])]).chain(stream::pending()));
        stalled.spawn(async move { api.open("POST", "jobs", "", Body::from_stream(body)).await });
    }
    tokio::time::sleep(Duration::from_millis(1)).await;
    stalled
}

#[tokio::test(start_paused = true)]
async fn stalled_requests_crowd_others_out_only_until_their_deadline() {
    let api = Api::new().await;
    let stalled = stall(&api, limits::CONCURRENT_REQUESTS, 1).await;
    api.get("jobs").await.refused(429, "already serves 1024 requests");
    api.get("/healthz").await.ok();
    assert!(stalled.join_all().await.iter().all(|response| response.status() == 408));
    api.get("jobs").await.ok();
}

#[tokio::test(start_paused = true)]
async fn unfinished_bodies_take_bounded_memory_and_give_it_back() {
    let api = Api::new().await;
    let mut stalled = stall(&api, limits::CONCURRENT_BODY_BYTES >> 20, 1 << 20).await;
    api.create("jobs", "db", job()).await.refused(429, "too many large requests");
    api.get("jobs").await.ok();
    stalled.shutdown().await;
    api.create("jobs", "db", job()).await.ok();
}
