//! Connects to a plugin's socket the moment it appears.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use super::grpc::Channel;
use super::{Connection, Connector};
use crate::api::backoff;

/// A plugin's error arrives in a header. This leaves room for a long error, which is shortened afterwards.
const MAX_HEADER_BYTES: u32 = 256 << 10;

pub struct UnixConnector;

#[async_trait]
impl Connector for UnixConnector {
    async fn connect(&self, socket: &Path) -> Connection {
        // Watching starts before the first try, so that a socket made in between is not missed.
        let mut folder = socket.parent().and_then(|folder| Folder::watch(folder).ok());
        let mut tries = 0;
        loop {
            let error = match handshake(socket).await {
                Ok(connection) => {
                    // Closing an inotify descriptor blocks for some milliseconds.
                    tokio::task::spawn_blocking(move || drop(folder));
                    return connection;
                }
                Err(error) => error,
            };
            tries += 1;
            // inotify reports the bind but not the listen, so a socket that exists but refuses is retried on a timer.
            let pause = tokio::time::sleep(backoff(tries, Duration::from_millis(1), Duration::from_millis(500)));
            let Some(watched) = &folder else {
                pause.await;
                continue;
            };
            tokio::select! {
                changed = watched.changed() => match changed {
                    Ok(()) => tries = 0,
                    Err(_) => folder = None,
                },
                () = pause, if error.kind() != io::ErrorKind::NotFound => {}
            }
        }
    }
}

async fn handshake(socket: &Path) -> io::Result<Connection> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (sender, connection) = hyper::client::conn::http2::Builder::new(TokioExecutor::new())
        .max_header_list_size(MAX_HEADER_BYTES)
        .handshake(stream)
        .await
        .map_err(io::Error::other)?;
    Ok(Connection { plugin: Arc::new(Channel(sender)), closed: connection.map(drop).boxed() })
}

struct Folder(AsyncFd<OwnedFd>);

impl Folder {
    fn watch(path: &Path) -> io::Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        inotify::add_watch(&events, path, WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ATTRIB)?;
        // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
        Ok(Self(unsafe { AsyncFd::register(events) }?))
    }

    async fn changed(&self) -> io::Result<()> {
        let read = |events: &OwnedFd| Ok(rustix::io::read(events, &mut [0; 1024][..]).map(drop)?);
        self.0.async_io(tokio::io::Interest::READABLE, read).await
    }
}
