//! HTTP/1.1 to a controller, for what the `berth` command never sends.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use berth::client::Config;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

pub struct Answer {
    pub status: u16,
    rest: BufReader<StreamOwned<ClientConnection, TcpStream>>,
}

impl Answer {
    /// The headers and the body, once the controller has closed the connection.
    pub fn text(mut self) -> String {
        let mut bytes = Vec::new();
        let ended = self.rest.read_to_end(&mut bytes);
        assert!(!ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock), "the answer never ended");
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

pub fn token_of(kubeconfig: impl AsRef<Path>) -> String {
    Config::load(kubeconfig.as_ref()).unwrap().token.expose().into()
}

/// `line` is like `GET /healthz`. It goes to the kubeconfig's first server, which must have a certificate for its host.
pub fn request(kubeconfig: impl AsRef<Path>, token: Option<&str>, line: &str) -> Answer {
    let config = Config::load(kubeconfig.as_ref()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&config.authority).unwrap()).unwrap();
    let tls = ClientConfig::builder_with_provider(berth::credentials::crypto_provider())
        .with_safe_default_protocol_versions();
    let tls = tls.unwrap().with_root_certificates(roots).with_no_client_auth();
    let socket = TcpStream::connect(&config.servers[0]).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    let host = socket.peer_addr().unwrap().ip();
    let mut stream = StreamOwned::new(ClientConnection::new(tls.into(), host.into()).unwrap(), socket);
    let authorization = token.map(|token| format!("Authorization: Bearer {token}\r\n")).unwrap_or_default();
    let request = format!("{line} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n{authorization}\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut rest = BufReader::new(stream);
    let mut first = String::new();
    rest.read_line(&mut first).unwrap();
    Answer { status: first.split(' ').nth(1).unwrap().parse().unwrap(), rest }
}
