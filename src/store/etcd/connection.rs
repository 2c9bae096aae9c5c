//! Bounded calls to one member at a time, moving to another when it fails.

use std::path::Path;
use std::time::Duration;

use etcd_client::{
    Certificate, Client, ClusterClient, ConnectOptions, GetOptions, GetResponse, Identity, KvClient, LeaseClient,
    MaintenanceClient, TlsOptions, WatchClient,
};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use secrecy::ExposeSecret;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::RETRY;
use super::fault::Fault;
use crate::store::{EtcdOptions, Result, StoreError};

/// The time limit for a whole call with its retries. It is long enough to outlast an election in etcd.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The time limit for one try of a call that can be repeated on another member.
const TRY_TIMEOUT: Duration = Duration::from_secs(4);
/// etcd hangs up on clients that ping more often than every 5 s.
const PING_EVERY: Duration = Duration::from_secs(6);
const MAX_PAGE_BYTES: usize = 32 << 20;
/// A watcher that catches up gets as many as 1,000 revisions in one message.
const MAX_WATCH_BYTES: usize = 256 << 20;

pub struct Connection {
    endpoints: Vec<String>,
    options: ConnectOptions,
    /// A key that the etcd user may read. Reading it shows whether a member works.
    probe_key: String,
    current: Mutex<Option<Member>>,
}

#[derive(Clone)]
pub struct Member {
    pub kv: KvClient,
    pub lease: LeaseClient,
    pub watch: WatchClient,
    pub cluster: ClusterClient,
    pub maintenance: MaintenanceClient,
    /// Cancelled by the first caller to find that this member has failed, so that all callers move to another together.
    pub abandoned: CancellationToken,
}

impl Connection {
    pub fn new(settings: &EtcdOptions, probe_key: String) -> Result<Self> {
        let mut options = ConnectOptions::new()
            .with_connect_timeout(TRY_TIMEOUT)
            .with_keep_alive(PING_EVERY, TRY_TIMEOUT)
            .with_keep_alive_while_idle(false)
            .with_require_leader(true)
            .with_auto_token_refresh(true);
        if let Some(tls) = tls(settings)? {
            options = options.with_tls(tls);
        }
        if let Some((user, password)) = &settings.login {
            options = options.with_user(user, password.expose_secret());
        }
        Ok(Self { endpoints: settings.endpoints.clone(), options, probe_key, current: Mutex::default() })
    }

    pub async fn range(&self, key: &str, options: Option<GetOptions>) -> Result<GetResponse> {
        self.repeatable(|mut member| {
            let options = options.clone();
            async move { member.kv.get(key, options).await }
        })
        .await
    }

    /// Reads the current revision, which also renews an expired login.
    pub async fn revision(&self) -> Result<u64> {
        Ok(super::revision_of(self.range(&self.probe_key, None).await?.header()))
    }

    /// Makes a call that does no harm if it happens twice.
    pub async fn repeatable<T, F>(&self, call: impl Fn(Member) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        self.persist(|member| {
            let abandoned = member.abandoned.clone();
            let call = call(member);
            async move {
                match abandoned.run_until_cancelled(timeout(TRY_TIMEOUT, call)).await {
                    Some(Ok(reply)) => reply.map_err(Fault::from),
                    _ => Err(Fault::silence()),
                }
                .map_err(|fault| match fault {
                    Fault::Unanswered(why) => Fault::Undelivered(why),
                    other => other,
                })
            }
        })
        .await
    }

    /// Makes a call that is sent again only when it surely had no effect.
    pub async fn write<T, F>(&self, call: impl Fn(Member) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        self.persist(|member| {
            let call = timeout(CALL_TIMEOUT, call(member));
            async move { Ok(call.await.map_err(|_| Fault::silence())??) }
        })
        .await
    }

    async fn persist<T, F>(&self, attempt: impl Fn(Member) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let deadline = Instant::now() + CALL_TIMEOUT;
        let mut trouble = None;
        while Instant::now() < deadline {
            if trouble.is_some() {
                sleep(RETRY).await;
            }
            let member = match timeout_at(deadline, self.member()).await {
                Ok(Ok(member)) => member,
                Ok(Err(StoreError::Unavailable(why))) => {
                    trouble = Some(why);
                    continue;
                }
                Ok(Err(refusal)) => return Err(refusal),
                Err(_) => break,
            };
            let abandoned = member.abandoned.clone();
            match attempt(member).await {
                Ok(reply) => return Ok(reply),
                Err(Fault::Final(error)) => return Err(error),
                Err(Fault::Undelivered(why)) => {
                    abandoned.cancel();
                    trouble = Some(why);
                }
                Err(Fault::Unanswered(why)) => {
                    abandoned.cancel();
                    return Err(StoreError::Unknown(format!("etcd failed to confirm it ({why})")));
                }
            }
        }
        Err(StoreError::Unavailable(format!(
            "etcd is unavailable ({}); check that most of its members are up and reachable, or see `berth store recover --help` \
             if the controllers run them and most are gone for good",
            trouble.as_deref().unwrap_or("no answer in time")
        )))
    }

    /// The member in use, or else the first to prove that it has a quorum behind it.
    pub async fn member(&self) -> Result<Member> {
        let mut current = self.current.lock().await;
        if let Some(member) = current.as_ref().filter(|member| !member.abandoned.is_cancelled()) {
            return Ok(member.clone());
        }
        let mut race = FuturesUnordered::new();
        for endpoint in &self.endpoints {
            race.push(async move { (endpoint, timeout(TRY_TIMEOUT, self.dial(endpoint)).await) });
        }
        let mut troubles = Vec::new();
        let mut refusals = Vec::new();
        while let Some((endpoint, dialled)) = race.next().await {
            match dialled.unwrap_or_else(|_| Err(Fault::silence())) {
                Ok(member) => return Ok(current.insert(member).clone()),
                Err(Fault::Final(refusal)) => {
                    troubles.push(format!("{endpoint}: {refusal}"));
                    refusals.push(refusal);
                }
                Err(Fault::Undelivered(why) | Fault::Unanswered(why)) => {
                    troubles.push(format!("{endpoint}: {why}"));
                }
            }
        }
        let unanimous = refusals.len() == troubles.len();
        let refusal = refusals.pop().filter(|_| unanimous);
        Err(refusal.unwrap_or_else(|| StoreError::Unavailable(troubles.join(", "))))
    }

    async fn dial(&self, endpoint: &str) -> Result<Member, Fault> {
        let client = Client::connect([endpoint], Some(self.options.clone())).await?;
        let mut kv = client.kv_client().max_decoding_message_size(MAX_PAGE_BYTES);
        kv.get(self.probe_key.as_str(), None).await?;
        Ok(Member {
            kv,
            lease: client.lease_client(),
            cluster: client.cluster_client(),
            maintenance: client.maintenance_client(),
            watch: client.watch_client().max_decoding_message_size(MAX_WATCH_BYTES),
            abandoned: CancellationToken::new(),
        })
    }
}

fn tls(settings: &EtcdOptions) -> Result<Option<TlsOptions>> {
    let invalid = |why: &str| Err(StoreError::Invalid(why.to_owned()));
    let all = |scheme| settings.endpoints.iter().all(|url| url.starts_with(scheme));
    if settings.endpoints.is_empty() || !(all("http://") || all("https://")) {
        return invalid("give etcd's members as URLs, all http://HOST:PORT or all https://HOST:PORT");
    }
    let read = |path: &Path| {
        std::fs::read(path)
            .map_err(|error| StoreError::Invalid(format!("cannot read {} for etcd: {error}", path.display())))
    };
    let identity = match (&settings.cert_file, &settings.key_file) {
        (Some(cert), Some(key)) => Some(Identity::from_pem(read(cert)?, read(key)?)),
        (None, None) => None,
        _ => return invalid("give the etcd client certificate and its key together"),
    };
    match (all("https://"), &settings.ca_file) {
        (true, Some(ca)) => {
            let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read(ca)?));
            Ok(Some(identity.into_iter().fold(tls, TlsOptions::identity)))
        }
        (true, None) => invalid("https:// etcd URLs need the file of the CA that signed etcd's certificates"),
        (false, None) if identity.is_none() => Ok(None),
        (false, _) => invalid("certificates for etcd need https:// URLs"),
    }
}

/// Paces a loop that retries through outages, and logs its error at most every 30 s.
pub struct Patience {
    doing: &'static str,
    next_log: Instant,
}

impl Patience {
    pub fn new(doing: &'static str) -> Self {
        Self { doing, next_log: Instant::now() }
    }

    pub async fn pause(&mut self, trouble: &StoreError) {
        if Instant::now() >= self.next_log {
            tracing::warn!("{}: {trouble}", self.doing);
            self.next_log = Instant::now() + Duration::from_secs(30);
        }
        sleep(RETRY).await;
    }
}
