//! The cluster's root of trust. It is made once and kept in the store, so controllers share it and backups carry it.

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData, date_time_ymd,
};
use ring::hmac;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::api::{Sensitive, Uid};
use crate::credentials::{Digest, random};
use crate::store::{Guard, Store, StoreError, Txn, Write};

/// The prefix of the keys that are kept here. Their values are as sensitive as Secrets.
pub const ACCESS_KEYS: &str = "access/";
const KEY: &str = "access/authority";
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u64,
    certificate: String,
    key: Sensitive,
    seed: Sensitive,
}

pub struct Authority {
    pub(super) pem: String,
    pub(super) certificate: CertificateDer<'static>,
    pub(super) issuer: Issuer<'static, KeyPair>,
    seed: hmac::Key,
}

impl Authority {
    /// Reads the CA, or makes it. If controllers start together on an empty store, one makes it and the others read it.
    pub async fn open(store: &dyn Store) -> Result<Self, StoreError> {
        super::persist("read the cluster's CA", || async {
            if let Some(entry) = store.get(KEY).await? {
                return Self::decode(&entry.value).map(Some);
            }
            let value = generate().map_err(|error| StoreError::Invalid(format!("cannot make a CA: {error}")))?;
            let writes = vec![Write::Put { key: KEY.into(), value: value.into() }];
            let _either_way = store.commit(Txn { guards: vec![Guard::Absent { key: KEY.into() }], writes }).await?;
            store.get(KEY).await?.map(|entry| Self::decode(&entry.value)).transpose()
        })
        .await
    }

    fn decode(bytes: &[u8]) -> Result<Self, StoreError> {
        let json: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
        if let Some(format) = json["format"].as_u64().filter(|format| *format > FORMAT) {
            return Err(StoreError::NewerFormat(format!(
                "the stored CA has format {format}, but this berth reads only up to {FORMAT}; use a newer berth"
            )));
        }
        let read = || {
            let stored: Stored = serde_json::from_value(json).ok()?;
            let certificate = CertificateDer::from_pem_slice(stored.certificate.as_bytes()).ok()?;
            let issuer = Issuer::from_ca_cert_der(&certificate, KeyPair::from_pem(stored.key.expose()).ok()?).ok()?;
            let seed = hmac::Key::new(hmac::HMAC_SHA256, &Digest::parse(stored.seed.expose())?.0);
            Some(Self { pem: stored.certificate, certificate, issuer, seed })
        };
        read().ok_or_else(|| StoreError::Corrupt(format!("the stored CA ({KEY}) is damaged; restore a backup")))
    }

    pub fn pin(&self) -> Digest {
        Digest::of(&self.certificate)
    }

    /// Derives a token's secret from its uid. Every controller can thus write the admin and join tokens to its files,
    /// although their secrets are not stored.
    pub(super) fn secret_of(&self, token: Uid) -> Digest {
        Digest::of(hmac::sign(&self.seed, &token.bits().to_be_bytes()))
    }
}

/// Uses P-256 and not the default, P-384, which is far slower: after a restart, thousands of agents make their TLS
/// handshakes at once.
pub(super) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn generate() -> anyhow::Result<Vec<u8>> {
    let key = new_key()?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    let id = Digest::of(key.der_bytes()).to_string();
    params.distinguished_name.push(DnType::CommonName, format!("Berth cluster {id:.12}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    // Every node and kubeconfig pins this certificate, so its expiry would cut them all off on the same day.
    params.not_before = date_time_ymd(1970, 1, 1);
    params.not_after = date_time_ymd(9999, 12, 31);
    let certificate = params.self_signed(&key)?.pem();
    let seed = Sensitive::new(Digest(random()?).to_string());
    Ok(serde_json::to_vec(&Stored { format: FORMAT, certificate, key: Sensitive::new(key.serialize_pem()), seed })?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Memory;

    #[tokio::test]
    async fn controllers_that_start_together_share_one_authority() {
        let store = Memory::new();
        let (one, two) = tokio::try_join!(Authority::open(&store), Authority::open(&store)).unwrap();
        let stranger = Authority::open(&Memory::new()).await.unwrap();
        let token = Uid::from_random(1);
        assert_eq!((one.pin(), one.secret_of(token)), (two.pin(), two.secret_of(token)));
        assert!(one.pin() != stranger.pin() && one.secret_of(token) != stranger.secret_of(token));
    }

    #[test]
    fn a_newer_or_damaged_authority_is_refused() {
        assert!(matches!(Authority::decode(br#"{"format": 2}"#), Err(StoreError::NewerFormat(_))));
        assert!(matches!(Authority::decode(br#"{"format": 1}"#), Err(StoreError::Corrupt(_))));
    }
}
