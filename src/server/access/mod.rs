//! Who may reach a controller: the cluster's CA, tokens, and the TLS port that the API and the link share.
//!
//! It touches the store's `access/` keys, Token records, the port, and two files in the data folder. It says who a
//! caller is, and leaves what a caller may do to `authorise`.

mod authority;
mod certificate;
mod controllers;
#[cfg(test)]
mod crowding;
mod files;
mod gate;
mod listener;
pub mod replacement;
mod routes;
#[cfg(test)]
mod tests;
mod tokens;
mod visit;

use std::time::Duration;

pub use authority::{ACCESS_KEYS, Authority, Stage};
pub use certificate::{MemberCredentials, tls_config};
pub use controllers::{Acceptance, Application, CONTROLLERS_PATH, Controllers, Listed, Listing, Peer, PeerStatus};
pub use files::CredentialFiles;
pub use gate::Gate;
pub use listener::serve;
pub use routes::{BACKUP_PATH, Issued, JOIN_TOKEN_PATH, NewToken, TOKENS_PATH, routes};
pub use tokens::Tokens;

use crate::store::StoreError;

/// Repeats `attempt` through an outage of the store. `attempt` returns `None` when it has lost a race with another
/// writer and must be repeated.
pub async fn persist<T, F>(what: &str, attempt: impl Fn() -> F) -> Result<T, StoreError>
where
    F: Future<Output = Result<Option<T>, StoreError>>,
{
    let mut failures = 0;
    loop {
        match attempt().await {
            Ok(Some(done)) => return Ok(done),
            Ok(None) => {}
            Err(
                error @ (StoreError::Unknown(_)
                | StoreError::Unavailable(_)
                | StoreError::Full(_)
                | StoreError::Compacted),
            ) => {
                tracing::warn!("cannot {what} yet: {error}");
            }
            Err(error) => return Err(error),
        }
        failures += 1;
        tokio::time::sleep(crate::api::backoff(failures, Duration::from_millis(5), Duration::from_secs(5))).await;
    }
}
