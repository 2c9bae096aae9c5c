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
    /// The seeds of earlier CAs, and last that of the next one. They only recognise tokens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_seeds: Vec<Sensitive>,
    /// The CA that is trusted beside this one while one replaces the other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    other: Option<Other>,
}

#[derive(Serialize, Deserialize)]
enum Other {
    Next { certificate: String, key: Sensitive },
    Previous { certificate: String },
}

/// How far the replacement of the CA has come. Each step takes effect in a controller when that is restarted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    OneAuthority,
    NextIsTrusted,
    NextSigns,
}

impl Stored {
    fn stage(&self) -> Stage {
        match self.other {
            None => Stage::OneAuthority,
            Some(Other::Next { .. }) => Stage::NextIsTrusted,
            Some(Other::Previous { .. }) => Stage::NextSigns,
        }
    }

    fn advanced(mut self) -> anyhow::Result<Self> {
        Ok(match self.other {
            None => {
                let Self { certificate, key, seed, .. } = generate()?;
                self.other_seeds.push(seed);
                Self { other: Some(Other::Next { certificate, key }), ..self }
            }
            Some(Other::Next { certificate, key }) => {
                if let Some(next) = self.other_seeds.last_mut() {
                    std::mem::swap(&mut self.seed, next);
                }
                Self { other: Some(Other::Previous { certificate: self.certificate }), certificate, key, ..self }
            }
            Some(Other::Previous { .. }) => Self { other: None, ..self },
        })
    }
}

pub struct Authority {
    /// The certificates to trust, with that of the CA that signs first.
    pub pem: String,
    /// Their digests, in the same order.
    pub pins: Vec<Digest>,
    pub stage: Stage,
    pub(super) certificate: CertificateDer<'static>,
    pub(super) issuer: Issuer<'static, KeyPair>,
    seed: hmac::Key,
    other_seeds: Vec<hmac::Key>,
    /// The revision that it was read at.
    revision: u64,
}

impl Authority {
    /// Reads the CA, or makes it. If controllers start together on an empty store, one makes it and the others read it.
    pub async fn open(store: &dyn Store) -> Result<Self, StoreError> {
        super::persist("read the cluster's CA", || async {
            if let Some(entry) = store.get(KEY).await? {
                return Self::read(&entry).map(Some);
            }
            let writes = vec![as_write(generate())?];
            let _either_way = store.commit(Txn { guards: vec![Guard::Absent { key: KEY.into() }], writes }).await?;
            store.get(KEY).await?.map(|entry| Self::read(&entry)).transpose()
        })
        .await
    }

    fn read(entry: &crate::store::Entry) -> Result<Self, StoreError> {
        Ok(Self { revision: entry.revision, ..Self::decode(&entry.value)? })
    }

    /// Stores the step that follows this one. Returns none if the stored CA has changed since this was read.
    pub async fn advance(&self, store: &dyn Store) -> Result<Option<Stage>, StoreError> {
        let Some(entry) = store.get(KEY).await? else { return Ok(None) };
        let next = serde_json::from_slice::<Stored>(&entry.value)
            .map_err(|_| anyhow::anyhow!("it is damaged"))
            .and_then(Stored::advanced);
        let stage = next.as_ref().ok().map(Stored::stage);
        let guards = vec![Guard::Unchanged { key: KEY.into(), revision: self.revision }];
        let outcome = store.commit(Txn { guards, writes: vec![as_write(next)?] }).await?;
        Ok(stage.filter(|_| matches!(outcome, crate::store::Outcome::Committed(_))))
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
            let as_key = |seed: &Sensitive| Some(hmac::Key::new(hmac::HMAC_SHA256, &Digest::parse(seed.expose())?.0));
            let (seed, other_seeds) = (as_key(&stored.seed)?, stored.other_seeds.iter().filter_map(as_key).collect());
            let stage = stored.stage();
            let other =
                stored.other.map(|(Other::Next { certificate, .. } | Other::Previous { certificate })| certificate);
            let pem = stored.certificate + other.as_deref().unwrap_or_default();
            let pins = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().map(Digest::of).collect();
            Some(Self { pem, pins, stage, certificate, issuer, seed, other_seeds, revision: 0 })
        };
        read().ok_or_else(|| StoreError::Corrupt(format!("the stored CA ({KEY}) is damaged; restore a backup")))
    }

    pub fn pin(&self) -> Digest {
        Digest::of(&self.certificate)
    }

    /// The pins, with commas between them.
    pub(super) fn spelled_pins(&self) -> String {
        self.pins.iter().map(Digest::to_string).collect::<Vec<_>>().join(",")
    }

    /// Derives a token's secret from its uid. Every controller can thus write the admin and join tokens to its files,
    /// although their secrets are not stored.
    pub(super) fn secret_of(&self, token: Uid) -> Digest {
        derive(&self.seed, token)
    }

    /// The secrets that a token with this uid has, under this CA and under the others.
    pub(super) fn possible_secrets_of(&self, token: Uid) -> impl Iterator<Item = Digest> {
        std::iter::once(&self.seed).chain(&self.other_seeds).map(move |seed| derive(seed, token))
    }
}

fn derive(seed: &hmac::Key, token: Uid) -> Digest {
    Digest::of(hmac::sign(seed, &token.bits().to_be_bytes()))
}

/// Uses P-256 and not the default, P-384, which is far slower: after a restart, thousands of agents make their TLS
/// handshakes at once.
pub(super) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn as_write(made: anyhow::Result<Stored>) -> Result<Write, StoreError> {
    let value = made.and_then(|stored| Ok(serde_json::to_vec(&stored)?));
    let value = value.map_err(|error| StoreError::Invalid(format!("cannot make a CA: {error}")))?;
    Ok(Write::Put { key: KEY.into(), value: value.into() })
}

fn generate() -> anyhow::Result<Stored> {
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
    Ok(Stored {
        format: FORMAT,
        certificate,
        key: Sensitive::new(key.serialize_pem()),
        seed,
        other_seeds: Vec::new(),
        other: None,
    })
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

    #[tokio::test]
    async fn the_old_seed_makes_no_later_token_and_each_step_knows_the_tokens_of_its_neighbours() {
        let (store, token) = (Memory::new(), Uid::from_random(1));
        let mut steps = vec![Authority::open(&store).await.unwrap()];
        for step in 0..3 {
            steps[step].advance(&store).await.unwrap().unwrap();
            steps.push(Authority::open(&store).await.unwrap());
        }
        let knows = |one: usize, other: usize| {
            steps[one].possible_secrets_of(token).any(|it| it == steps[other].secret_of(token))
        };
        assert!((0..3).all(|step| knows(step, step + 1) && knows(step + 1, step)));
        assert!(knows(3, 0) && !knows(0, 3));
    }
}
