//! Which of a store's entries are encrypted at rest.

use std::sync::Arc;

use crate::api::Kind;
use crate::cache;
use crate::server::access;
use crate::store::{Key, Result, Sealed, Store};

/// Fails if the key does not open what is stored. What was stored before there was a key is encrypted now.
pub async fn open(raw: Arc<dyn Store>, key: Option<Key>) -> Result<Sealed> {
    let sealed = Sealed::new(raw, key, &[access::ACCESS_KEYS, &cache::prefix_of(Kind::Secret)]);
    access::persist("check the stored secrets", || async { sealed.seal_existing().await.map(Some) }).await?;
    Ok(sealed)
}
