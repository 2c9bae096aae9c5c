//! Which back end to use, and opening it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use secrecy::SecretString;

use super::embedded::Embedded;
use super::{Members, Result, Store, backup};

#[derive(Clone, Debug)]
pub enum Location {
    /// A file, made if absent, in a folder that exists.
    Embedded(PathBuf),
    Etcd(EtcdOptions),
}

#[derive(Clone, Debug)]
pub struct EtcdOptions {
    /// Members of one cluster, all `http://HOST:PORT` or all `https://HOST:PORT`.
    pub endpoints: Vec<String>,
    /// Every key lives under it, so that one etcd can serve several clusters.
    pub prefix: String,
    /// The PEM file of the authority that signed etcd's certificates. HTTPS needs it.
    pub ca_file: Option<PathBuf>,
    /// The PEM file of a client certificate, given together with `key_file`.
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    /// A user's name and password.
    pub login: Option<(String, SecretString)>,
    /// How often the leader compacts, and so the least history kept. Compaction covers all of
    /// etcd, not just the prefix; `None` leaves it to the operator.
    pub compact_every: Option<Duration>,
}

impl EtcdOptions {
    pub fn new(endpoints: Vec<String>) -> Self {
        Self {
            endpoints,
            prefix: "/berth".to_owned(),
            ca_file: None,
            cert_file: None,
            key_file: None,
            login: None,
            compact_every: Some(Duration::from_secs(60)),
        }
    }
}

impl Location {
    /// Opens the store for service. It waits as long as it takes for an etcd that does not answer,
    /// and logs why.
    pub async fn open(&self) -> Result<Arc<dyn Store>> {
        let store = self.open_for_restore().await?;
        backup::refuse_if_half_restored(&*store).await?;
        Ok(store)
    }

    /// Like [`Location::open`], but accepts a store whose restore was interrupted.
    pub async fn open_for_restore(&self) -> Result<Arc<dyn Store>> {
        match self {
            Location::Embedded(path) => Ok(Arc::new(Embedded::open(path).await?)),
            #[cfg(feature = "etcd")]
            Location::Etcd(options) => Ok(Arc::new(super::etcd::Etcd::open(options).await?)),
            #[cfg(not(feature = "etcd"))]
            Location::Etcd(_) => Err(without_etcd()),
        }
    }
}

impl EtcdOptions {
    /// For an etcd that Berth runs itself. It connects at its first call.
    pub fn members(&self) -> Result<Arc<dyn Members>> {
        #[cfg(feature = "etcd")]
        return Ok(Arc::new(super::etcd::EtcdMembers::new(self)?));
        #[cfg(not(feature = "etcd"))]
        Err(without_etcd())
    }
}

#[cfg(not(feature = "etcd"))]
fn without_etcd() -> super::StoreError {
    super::StoreError::Invalid("this berth was built without etcd support; build it with `--features etcd`".into())
}
