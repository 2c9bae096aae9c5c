//! Tests how much of a real port's capacity one client can take, and for how long.

use crate::server::audit::Trail;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Router};
use http::Request;
use hyper::client::conn::http2::SendRequest;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::visit::Visit;
use super::{Authority, Gate, Tokens, serve, tls_config};
use crate::api::Role;
use crate::cache::{Clock, Cluster};
use crate::credentials::Connector;
use crate::link::Hub;
use crate::server::authorise::Caller;
use crate::server::desk::Desk;
use crate::server::reply::{SendWithin, holding};
use crate::server::shares::Pool;
use crate::store::Memory;

/// Serves `api` until the test ends, and connects to it over HTTP/2.
async fn connect(api: Router) -> SendRequest<Body> {
    let store = Memory::new();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let authority = Arc::new(Authority::open(&store).await.unwrap());
    let (cluster, follow) = Cluster::open(Arc::new(store), Clock::system()).await.unwrap();
    tokio::spawn(follow);
    let tokens = Arc::new(Tokens::new(cluster.clone(), authority.clone()));
    let hub = Arc::new(Hub::new(address.clone(), watch::channel(Vec::new()).1));
    let connector = Connector::new(authority.pin()).unwrap();
    let tls = tls_config(authority, Vec::new(), Clock::system()).unwrap();
    let desk = Desk::new(cluster.clone(), hub.clone(), cluster.store().clone());
    tokio::spawn(serve(
        listener,
        tls,
        Gate { api, hub, desk, tokens, trail: Trail::new(cluster) },
        CancellationToken::new(),
    ));
    connector.connect(&address).await.unwrap()
}

#[tokio::test]
async fn a_reply_that_is_not_read_keeps_its_slot_until_its_deadline_and_no_longer() {
    const DEADLINE: Duration = Duration::from_millis(500);
    let (slots, mut taken) = mpsc::unbounded_channel();
    let reply = async move || {
        let (slot, released) = mpsc::channel::<()>(1);
        slots.send(released).unwrap();
        // The body is one piece, and is larger than the client's flow-control window.
        holding((Extension(SendWithin(DEADLINE)), vec![0u8; 8 << 20]).into_response(), slot)
    };
    let mut client = connect(Router::new().route("/healthz", get(reply))).await;
    let began = std::time::Instant::now();
    let _unread = client.send_request(Request::get("https://any/healthz").body(Body::empty()).unwrap()).await.unwrap();
    let mut released = taken.recv().await.unwrap();
    // This limit is well within the 30 s after which a connection without a token is closed anyway.
    timeout(Duration::from_secs(20), released.recv()).await.expect("the slot was never given back");
    assert!(began.elapsed() >= DEADLINE);
}

#[tokio::test]
async fn http2_headers_past_64_kib_are_refused() {
    for (pieces, passes) in [(6, true), (7, false), (10, false)] {
        let mut client = connect(Router::new().route("/healthz", get(async || "ok"))).await;
        let mut request = Request::get("https://any/healthz");
        for piece in 0..pieces {
            request = request.header(format!("x-{piece}"), "a".repeat(10_000));
        }
        let answer = client.send_request(request.body(Body::empty()).unwrap()).await;
        assert_eq!(answer.is_ok_and(|answer| answer.status() == 200), passes, "{pieces} headers of 10,000 bytes");
    }
}

#[test]
fn a_connection_past_its_tokens_share_is_closed_and_an_admins_is_not() {
    let anonymous_slots = Arc::new(Semaphore::new(100));
    let clients = Pool::new(4, "connections");
    let visits = [Role::ReadOnly, Role::ReadOnly, Role::ReadOnly, Role::Admin].map(|role| {
        let visit = Visit::new(anonymous_slots.clone().try_acquire_owned().unwrap(), clients.clone());
        let caller = Caller::new(role.to_string(), role);
        // A second request on the same connection takes no second slot.
        for _ in 0..2 {
            assert_eq!(visit.welcome_client(&caller).is_err(), visit.hang_up.is_cancelled());
        }
        visit
    });
    assert_eq!(visits.each_ref().map(|visit| visit.hang_up.is_cancelled()), [false, false, true, false]);
    assert_eq!(anonymous_slots.available_permits(), 99);
}
