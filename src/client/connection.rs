//! One HTTP/2 connection, to whichever controller answers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, USER_AGENT, WARNING};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::{Call, Config, Error, Result, Status};
use crate::api::{FEATURES_HEADER, Features};
use crate::credentials::{crypto_provider, http2_client};
use crate::link::{Frame, Reader};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long each controller is dialled alone before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
/// The time limit for an answer to begin. The same limit then applies again to reading all of it.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A quiet stream pings this often, and gives up after twice as long, to notice a controller that has hung.
const KEEP_ALIVE: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: usize = 1 << 30;

type Body = UnsyncBoxBody<Bytes, Infallible>;

/// Cheap to clone; the clones share a connection, which is made at the first call.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    warn: fn(&str),
}

struct Shared {
    tls: TlsConnector,
    authorization: HeaderValue,
    state: tokio::sync::Mutex<State>,
}

struct State {
    /// The list of servers is rotated so that the connected one is first.
    config: Config,
    sender: Option<http2::SendRequest<Body>>,
}

impl Client {
    pub fn new(config: &Config) -> Result<Self> {
        let unusable = |what: &str| Error::Config(format!("the kubeconfig's {what} is damaged"));
        let mut roots = rustls::RootCertStore::empty();
        if roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&config.authority).flatten()).0 == 0 {
            return Err(unusable("certificate authority"));
        }
        let mut tls = rustls::ClientConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::Config(format!("cannot set up TLS: {error}")))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let mut authorization =
            HeaderValue::from_str(&format!("Bearer {}", config.token.expose())).map_err(|_| unusable("token"))?;
        authorization.set_sensitive(true);
        let state = State { config: config.clone(), sender: None }.into();
        Ok(Self { shared: Arc::new(Shared { tls: Arc::new(tls).into(), authorization, state }), warn: |_| {} })
    }

    /// Makes the client call `warn` with each warning that comes with an answer.
    pub fn with_warnings(self, warn: fn(&str)) -> Self {
        Self { warn, ..self }
    }

    pub async fn json<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        Ok(serde_json::from_slice(&self.stream(call).await?.whole().await?)?)
    }

    /// Returns once a successful answer has begun. A read that one controller cannot serve goes to the next; a write
    /// is never sent twice.
    pub async fn stream(&self, call: Call) -> Result<Download> {
        let mut retries = if call.method.is_safe() { self.shared.state.lock().await.config.servers.len() } else { 0 };
        loop {
            match self.send(&call, Full::new(call.body.clone()).boxed_unsync()).await {
                Err(error) if retries > 0 && error.is_transient() && !matches!(error, Error::Unreachable(_)) => {
                    retries -= 1;
                    // Each controller takes seconds to find that it has no quorum.
                    if error.code() == Some(503) && retries > 0 {
                        (self.warn)(&format!("{error}; asking again"));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    /// Opens a two-way stream. The request's body carries frames to the server while the answer's frames are read.
    pub async fn tunnel(&self, call: Call) -> Result<(mpsc::Sender<Frame>, Reader<Incoming>)> {
        let (frames, body) = Frame::body();
        Ok((frames, Reader::new(self.send(&call, body.boxed_unsync()).await?.0)))
    }

    async fn send(&self, call: &Call, body: Body) -> Result<Download> {
        let (server, mut sender) = self.connection().await?;
        let request = http::Request::builder()
            .method(&call.method)
            .uri(format!("https://{server}{}", call.path))
            .header(AUTHORIZATION, &self.shared.authorization)
            .header(USER_AGENT, concat!("berth/", env!("CARGO_PKG_VERSION")))
            .header(FEATURES_HEADER, Features::ours().to_string())
            .header(ACCEPT, call.accept)
            .header(CONTENT_TYPE, call.content_type)
            .body(body)
            .map_err(|error| Error::Config(format!("the request cannot be made: {error}")))?;
        let outcome = async {
            let (head, body) =
                bounded(async { sender.send_request(request).await.map_err(broken) }).await?.into_parts();
            for text in
                head.headers.get_all(WARNING).iter().filter_map(|value| value.as_bytes().strip_prefix(b"299 - "))
            {
                (self.warn)(&serde_json::from_slice(text).unwrap_or_else(|_| String::from_utf8_lossy(text)));
            }
            if head.status.is_success() {
                return Ok(Download(body));
            }
            Err(Error::from(Status::read(head.status, &Download(body).whole().await?)))
        };
        let outcome = outcome.await;
        if outcome.as_ref().is_err_and(Error::is_transient) {
            self.turn_from(&server).await;
        }
        outcome
    }

    async fn connection(&self) -> Result<(String, http2::SendRequest<Body>)> {
        let mut state = self.shared.state.lock().await;
        let sender = match state.sender.clone().filter(|sender| !sender.is_closed()) {
            Some(sender) => sender,
            None => {
                let (index, sender) = self.dial_any(&state.config).await?;
                state.config.servers.rotate_left(index);
                state.sender.insert(sender).clone()
            }
        };
        Ok((state.config.servers.first().cloned().unwrap_or_default(), sender))
    }

    async fn turn_from(&self, server: &String) {
        let mut state = self.shared.state.lock().await;
        if state.config.servers.first() == Some(server) && state.sender.take().is_some() {
            state.config.servers.rotate_left(1);
        }
    }

    async fn dial_any(&self, config: &Config) -> Result<(usize, http2::SendRequest<Body>)> {
        let attempts = config.servers.iter().enumerate().map(|(index, server)| async move {
            if index > 0 {
                sleep(HEAD_START * index as u32).await;
            }
            match timeout(CONNECT_TIMEOUT, self.dial(server, &config.server_name)).await {
                Ok(Ok(sender)) => Ok((index, sender)),
                Ok(Err(error)) => Err(format!("{server}: {error}")),
                Err(_) => Err(format!("{server}: silent for {}s", CONNECT_TIMEOUT.as_secs())),
            }
        });
        let mut attempts = attempts.collect::<FuturesUnordered<_>>();
        let mut faults = Vec::new();
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(connected) => return Ok(connected),
                Err(fault) => faults.push(fault),
            }
        }
        if faults.iter().any(|fault| fault.contains("UnknownIssuer")) {
            faults
                .push("if the CA was replaced, copy certificate-authority-data from a controller's kubeconfig".into());
        }
        Err(Error::Unreachable(faults.join("; ")))
    }

    async fn dial(&self, server: &str, name: &str) -> std::io::Result<http2::SendRequest<Body>> {
        let name = ServerName::try_from(name.to_owned()).map_err(std::io::Error::other)?;
        let socket = TcpStream::connect(server).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = http2_client()
            .keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(2 * KEEP_ALIVE)
            .handshake(TokioIo::new(self.shared.tls.connect(name, socket).await?))
            .await
            .map_err(std::io::Error::other)?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

/// The body of an answer.
pub struct Download(Incoming);

impl Download {
    /// The next piece, however long it takes. Safe to cancel.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        while let Some(frame) = self.0.frame().await {
            if let Ok(bytes) = frame.map_err(broken)?.into_data() {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    async fn whole(mut self) -> Result<Vec<u8>> {
        bounded(async {
            let mut whole = Vec::new();
            while let Some(chunk) = self.chunk().await? {
                whole.extend_from_slice(&chunk);
                if whole.len() > MAX_ANSWER_BYTES {
                    return Err(Error::Unreadable("it is over 1 GiB".into()));
                }
            }
            Ok(whole)
        })
        .await
    }
}

async fn bounded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(Error::Interrupted(format!("gave up after {}s", CALL_TIMEOUT.as_secs())));
    timeout(CALL_TIMEOUT, work).await.unwrap_or_else(late)
}

fn broken(error: hyper::Error) -> Error {
    Error::Interrupted(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
}
