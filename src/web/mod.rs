//! The live, read-only page of `berth ui`, served on loopback to one user's browser.
//!
//! It is an ordinary client of the cluster. The browser gets summaries from `rows`, and never the cluster's token or a
//! way to the API. `page/` holds the page itself, which is served as it is written.

mod access;
mod feed;
mod readings;
mod routes;
mod rows;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use self::access::BrowserAccess;
pub use self::feed::Feed;
pub use self::routes::Site;

/// The most open connections. A browser opens only six, and any beyond the limit wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 64 << 10;

pub async fn serve(listener: TcpListener, site: Arc<Site>) -> Infallible {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);
    loop {
        let place = places.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let site = site.clone();
        let service = hyper::service::service_fn(move |request: http::Request<_>| {
            let site = site.clone();
            async move { Ok::<_, Infallible>(site.respond(request.into_parts().0).await) }
        });
        let connection = http.serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move { drop((connection.await, place)) });
    }
}
