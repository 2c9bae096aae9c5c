//! The certificates that the CA signs. A controller's own lives only in memory, and a handshake that finds it old gets a
//! new one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose, date_time_ymd,
};
use rustls::ServerConfig;
use rustls::pki_types::ServerName;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use super::Authority;
use crate::api::{Sensitive, Timestamp};
use crate::cache::Clock;
use crate::credentials::{HTTP2, PLAIN_LINK, SERVER_NAME, crypto_provider};

const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFETIME: Duration = DAY.saturating_mul(90);
const RENEW_AFTER: Duration = DAY.saturating_mul(30);
/// The certificate is valid from this long ago, so that clients whose clocks are behind accept it.
const BACKDATED: Duration = DAY.saturating_mul(7);

/// `hosts` are the DNS names and IP addresses that the certificate has beside those of loopback.
pub fn tls_config(authority: Arc<Authority>, hosts: Vec<String>, clock: Clock) -> anyhow::Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::builder_with_provider(crypto_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Renewing::new(authority, hosts, clock)?));
    config.alpn_protocols = vec![PLAIN_LINK.to_vec(), HTTP2.to_vec(), b"http/1.1".to_vec()];
    // Session resumption is off because no client would use it: each either keeps its connection or exits.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

struct Renewing {
    authority: Arc<Authority>,
    hosts: Vec<String>,
    clock: Clock,
    issued: Mutex<(Timestamp, Arc<CertifiedKey>)>,
}

impl Renewing {
    fn new(authority: Arc<Authority>, hosts: Vec<String>, clock: Clock) -> anyhow::Result<Self> {
        for host in &hosts {
            let valid = ServerName::try_from(host.strip_prefix("*.").unwrap_or(host)).is_ok();
            ensure!(valid, "{host:?} cannot go in a certificate; give a DNS name or an IP address, without a port");
        }
        let always = [SERVER_NAME, "localhost", "127.0.0.1", "::1"].map(String::from);
        let hosts = Vec::from_iter(hosts.into_iter().chain(always).collect::<BTreeSet<_>>());
        let now = clock.now();
        let first = issue(&authority, &hosts, now).context("cannot make the controller's certificate")?;
        Ok(Self { authority, hosts, clock, issued: Mutex::new((now, first)) })
    }

    /// The certificate, renewed first if it is due. The wall clock is read on every call, which also handles a clock
    /// that was set to another time, or a machine that was suspended.
    fn current(&self) -> Arc<CertifiedKey> {
        let mut issued = self.issued.lock();
        let now = self.clock.now();
        if now < issued.0 || now.since(issued.0) > RENEW_AFTER {
            match issue(&self.authority, &self.hosts, now) {
                Ok(renewed) => *issued = (now, renewed),
                Err(error) => tracing::error!("cannot renew the controller's certificate: {error}"),
            }
        }
        issued.1.clone()
    }
}

impl ResolvesServerCert for Renewing {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

impl std::fmt::Debug for Renewing {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.hosts.fmt(f)
    }
}

fn issue(authority: &Authority, hosts: &[String], now: Timestamp) -> anyhow::Result<Arc<CertifiedKey>> {
    let mut params = parameters("Berth controller", hosts)?;
    let epoch = date_time_ymd(1970, 1, 1);
    let elapsed = now.since(Timestamp::default());
    params.not_before = epoch + elapsed.saturating_sub(BACKDATED);
    params.not_after = epoch + elapsed + LIFETIME;
    let key = super::authority::new_key()?;
    // Agents know only the digest of the CA's certificate, so the chain includes that certificate.
    let chain = vec![params.signed_by(&key, &authority.issuer)?.into(), authority.certificate.clone()];
    Ok(Arc::new(CertifiedKey::from_der(chain, key.into(), &crypto_provider())?))
}

fn parameters(name: &str, hosts: &[String]) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

/// What an etcd member shows to its peers and its controller, and that controller to it. These are the only certificates
/// of the CA that a client can show, so etcd lets in nobody else.
#[derive(Serialize, Deserialize)]
pub struct MemberCredentials {
    pub authority: String,
    /// The certificate and its key, in PEM.
    pub identity: Sensitive,
}

impl MemberCredentials {
    pub fn issue(authority: &Authority, hosts: &[String]) -> anyhow::Result<Self> {
        let mut params = parameters("Berth etcd member", &[hosts, &["127.0.0.1".into()]].concat())?;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        // The CA's key is in etcd, so a cluster that was off when these expired could never start again.
        params.not_before = date_time_ymd(1970, 1, 1);
        params.not_after = date_time_ymd(9999, 12, 31);
        let key = super::authority::new_key()?;
        let identity = params.signed_by(&key, &authority.issuer)?.pem() + &key.serialize_pem();
        Ok(Self { authority: authority.pem.clone(), identity: Sensitive::new(identity) })
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;
    use crate::store::Memory;

    async fn renewing(host: &str) -> anyhow::Result<Renewing> {
        let clock = Clock::simulated("2030-01-01T00:00:00Z".parse().unwrap(), 0);
        Renewing::new(Authority::open(&Memory::new()).await?.into(), vec![host.into()], clock)
    }

    fn is_valid(source: &Renewing, key: &CertifiedKey, host: &str) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(source.authority.certificate.clone()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto_provider()).build().unwrap();
        let now = UnixTime::since_unix_epoch(source.clock.now().since(Timestamp::default()));
        verifier.verify_server_cert(&key.cert[0], &key.cert[1..], &host.try_into().unwrap(), &[], now).is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn the_certificate_is_renewed_before_it_expires() {
        let source = renewing("10.0.0.1").await.unwrap();
        let first = source.current();
        tokio::time::advance(DAY).await;
        assert!(Arc::ptr_eq(&first, &source.current()));
        tokio::time::advance(RENEW_AFTER).await;
        assert!(is_valid(&source, &first, "10.0.0.1") && !Arc::ptr_eq(&first, &source.current()));
        tokio::time::advance(DAY * 365 * 20).await;
        assert!(!is_valid(&source, &first, "10.0.0.1") && is_valid(&source, &source.current(), "10.0.0.1"));
    }

    #[tokio::test]
    async fn a_client_that_has_every_curve_is_not_made_to_use_the_slow_one() {
        let authority = Arc::new(Authority::open(&Memory::new()).await.unwrap());
        let mut roots = rustls::RootCertStore::empty();
        roots.add(authority.certificate.clone()).unwrap();
        let mut provider = Arc::unwrap_or_clone(crypto_provider());
        provider.kx_groups = rustls::crypto::ring::ALL_KX_GROUPS.to_vec();
        let client = rustls::ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
        let client = Arc::new(client.unwrap().with_root_certificates(roots).with_no_client_auth());
        let server = tls_config(authority, Vec::new(), Clock::system()).unwrap();

        let (near, far) = tokio::io::duplex(1 << 16);
        let connect = tokio_rustls::TlsConnector::from(client).connect(SERVER_NAME.try_into().unwrap(), near);
        let (stream, _) = tokio::try_join!(connect, tokio_rustls::TlsAcceptor::from(server).accept(far)).unwrap();
        assert_eq!(stream.get_ref().1.negotiated_key_exchange_group().unwrap().name(), rustls::NamedGroup::X25519);
    }

    #[tokio::test]
    async fn the_certificate_names_loopback_and_the_given_hosts_only() {
        let source = renewing("berth.example").await.unwrap();
        for host in ["berth.example", "localhost", "127.0.0.1", "::1", SERVER_NAME] {
            assert!(is_valid(&source, &source.current(), host), "{host}");
        }
        assert!(!is_valid(&source, &source.current(), "other.example"));
        assert!(renewing("berth.example:7443").await.is_err());
    }
}
