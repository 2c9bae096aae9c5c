//! Connections to a controller that is known by its CA.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::Body;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::ring::kx_group;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::read_ahead::ReadAhead;
use super::token::Digest;

/// Every controller's certificate has this name, so a controller can be verified at any address that reaches it.
pub const SERVER_NAME: &str = "controller.berth.internal";

/// The names by which the TLS handshake chooses a protocol.
pub const HTTP2: &[u8] = b"h2";
pub const PLAIN_LINK: &[u8] = b"berth-link/1";

/// The kernel repeats a lost SYN after a second, and then ever more slowly; a fresh attempt is quicker.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const PING_AFTER: Duration = Duration::from_secs(20);

/// The largest HTTP/2 frame that is taken. Each frame of a volume's data wakes several tasks on its way.
pub const FRAME_BYTES: u32 = 128 << 10;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds quickly and is linked already")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::ring::default_provider();
    // A rustls server insists on P-384 if both ends have it. That costs a round trip and a millisecond at each end, and
    // after a restart every agent needs a handshake.
    provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    // Processors have instructions for SHA-256 and none for SHA-384, which a handshake uses dozens of times.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

/// Sends small messages at once, and has the kernel notice a peer that vanished from a quiet connection.
pub fn tune_socket(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10))?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

/// HTTP/2 for a client of a controller.
pub fn http2_client() -> http2::Builder<TokioExecutor> {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    // h2 counts each unread frame as at least 256 bytes, and hangs up past half the connection's window. This leaves
    // room for a whole stream's window of a log that arrives a byte at a time.
    builder.timer(TokioTimer::new()).initial_stream_window_size(1 << 20).initial_connection_window_size(1 << 30);
    builder.max_frame_size(FRAME_BYTES);
    builder
}

/// Why a controller could not be reached. Every kind is worth another try, because controllers come back and token
/// files get written or corrected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DialError {
    /// No controller answered, or none leads.
    #[error("{0}")]
    Unreachable(String),
    /// The error lasts until someone fixes it: a missing or malformed token, another cluster's
    /// controller, or another protocol.
    #[error("{0}")]
    Misconfigured(String),
}

#[derive(Clone)]
pub struct Connector(TlsConnector);

impl Connector {
    /// Trusts only the CA whose certificate has this digest.
    pub fn new(pin: Digest) -> Result<Self, DialError> {
        Self::for_any_of(vec![pin])
    }

    /// There are two while the cluster's CA is being replaced.
    pub fn for_any_of(pins: Vec<Digest>) -> Result<Self, DialError> {
        let provider = crypto_provider();
        let verifier = Arc::new(Pinned { pins, algorithms: provider.signature_verification_algorithms });
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(|error| DialError::Misconfigured(format!("cannot set up TLS: {error}")))?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_no_client_auth();

        config.resumption = Resumption::disabled();
        Ok(Self(Arc::new(config).into()))
    }

    /// The connection stays open for as long as it has requests. The caller must set a time limit for the handshake.
    pub async fn connect<B>(&self, address: &str) -> Result<SendRequest<B>, DialError>
    where
        B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + Unpin + 'static,
    {
        let connection = self.open(address).await?;
        connection.into_http2().await.map_err(|error| DialError::Unreachable(format!("{address}: {error}")))
    }

    /// Makes the TLS handshake for HTTP/2.
    pub async fn open(&self, address: &str) -> Result<Connection, DialError> {
        self.open_offering(address, &[HTTP2]).await
    }

    /// As [`Self::open`], but the controller may choose a plain link.
    pub async fn open_for_link(&self, address: &str) -> Result<Connection, DialError> {
        self.open_offering(address, &[PLAIN_LINK, HTTP2]).await
    }

    async fn open_offering(&self, address: &str, protocols: &[&[u8]]) -> Result<Connection, DialError> {
        let connect = async {
            let socket = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
            tune_socket(&socket)?;
            let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
            let protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            Ok(Connection(self.0.with_alpn(protocols).connect(name, ReadAhead::new(socket)).await?.into()))
        };
        connect.await.map_err(|error: io::Error| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                DialError::Misconfigured(format!("{address} is not a controller of this cluster: it has another CA"))
            }
            Some(rustls::Error::InvalidCertificate(why)) => {
                DialError::Misconfigured(format!("{address}: {why}; check the clocks of both machines"))
            }
            _ => DialError::Unreachable(format!("{address}: {error}")),
        })
    }
}

/// TLS to a controller, with nothing said yet.
pub struct Connection(Box<TlsStream<ReadAhead>>);

impl Connection {
    pub fn is_plain_link(&self) -> bool {
        self.0.get_ref().1.alpn_protocol() == Some(PLAIN_LINK)
    }

    pub fn into_stream(self) -> Box<TlsStream<ReadAhead>> {
        self.0
    }

    pub async fn into_http2<B>(self) -> hyper::Result<SendRequest<B>>
    where
        B: Body<Data = Bytes, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + Unpin + 'static,
    {
        let (sender, connection) =
            http2_client().keep_alive_interval(PING_AFTER).handshake(TokioIo::new(self.0)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

/// A controller sends its CA's certificate along with its own. The pin says whether that is the CA to trust.
#[derive(Debug)]
struct Pinned {
    pins: Vec<Digest>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let authority = chain.iter().find(|certificate| self.pins.contains(&Digest::of(certificate)));
        let mut roots = RootCertStore::empty();
        roots.add(authority.ok_or(CertificateError::UnknownIssuer)?.clone())?;
        let leaf = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &[], now, self.algorithms.all)?;
        verify_server_name(&leaf, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
