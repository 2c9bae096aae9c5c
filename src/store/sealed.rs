//! Encryption at rest for the values under chosen prefixes.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use tokio::sync::watch;

use super::{Batch, Entry, Event, Guard, Leadership, Outcome, Page, Result, Revision, Store, StoreError, Txn, Write};

/// A sealed value is this marker, a format byte, a random nonce, the ciphertext and its tag.
const MARKER: &[u8] = b"\0sealed";
const FORMAT: u8 = 1;
const OVERHEAD: usize = MARKER.len() + 1 + NONCE_LEN + MAX_TAG_LEN;
const KEY_BYTES: usize = 32;

#[derive(Clone)]
pub struct Key {
    own: LessSafeKey,
    /// While the key is being replaced, the other one. It only opens values.
    spare: Option<Box<Key>>,
}

impl Key {
    /// Reads 32 bytes, given as they are, in hex or in base64.
    pub fn read(path: &Path) -> Result<Self> {
        let mut content = Vec::new();
        let read = std::fs::File::open(path).and_then(|file| file.take(1024).read_to_end(&mut content));
        let path = path.display();
        read.map_err(|error| StoreError::Invalid(format!("cannot read the key file {path}: {error}")))?;
        Self::parse(&content).ok_or_else(|| {
            StoreError::Invalid(format!(
                "the key file {path} must hold {KEY_BYTES} random bytes, raw or in hex or base64; \
                 make one with `head -c {KEY_BYTES} /dev/urandom`"
            ))
        })
    }

    pub fn with_spare(self, spare: Option<Key>) -> Self {
        Self { spare: spare.map(Box::new), ..self }
    }

    /// The same for equal keys, and of no use in finding the key.
    pub fn fingerprint(&self) -> String {
        let nothing =
            self.own.seal_in_place_separate_tag(Nonce::assume_unique_for_key([0; NONCE_LEN]), Aad::empty(), &mut []);
        nothing.map(hex::encode).unwrap_or_default()
    }

    fn parse(content: &[u8]) -> Option<Self> {
        let text = content.trim_ascii_end();
        let bytes = if content.len() == KEY_BYTES {
            content.to_vec()
        } else if text.len() == 2 * KEY_BYTES {
            hex::decode(text).ok()?
        } else {
            base64::engine::general_purpose::STANDARD.decode(text).ok()?
        };
        UnboundKey::new(&CHACHA20_POLY1305, &bytes).ok().map(|key| Self { own: LessSafeKey::new(key), spare: None })
    }

    // The entry's key is authenticated too, so that a value cannot be moved to another record.
    fn seal(&self, name: &str, value: &[u8]) -> Option<Bytes> {
        let mut nonce = [0; NONCE_LEN];
        SystemRandom::new().fill(&mut nonce).ok()?;
        let mut body = value.to_vec();
        let once = Nonce::assume_unique_for_key(nonce);
        self.own.seal_in_place_append_tag(once, Aad::from(name), &mut body).ok()?;
        Some([MARKER, &[FORMAT], &nonce, &body].concat().into())
    }

    fn open(&self, name: &str, sealed: &[u8]) -> Option<Bytes> {
        let (nonce, body) = sealed.split_first_chunk()?;
        let mut body = body.to_vec();
        let once = Nonce::assume_unique_for_key(*nonce);
        let length = self.own.open_in_place(once, Aad::from(name), &mut body).ok()?.len();
        body.truncate(length);
        Some(body.into())
    }
}

/// A store that encrypts ("seals") values on write if it has a key, and decrypts ("opens") them on read. Values that
/// were stored unencrypted stay readable.
pub struct Sealed {
    inner: Arc<dyn Store>,
    policy: Arc<Policy>,
}

struct Policy {
    key: Option<Key>,
    prefixes: Vec<String>,
}

impl Sealed {
    pub fn new(inner: Arc<dyn Store>, key: Option<Key>, prefixes: &[&str]) -> Self {
        let prefixes = prefixes.iter().map(|&prefix| prefix.to_owned()).collect();
        Self { inner, policy: Arc::new(Policy { key, prefixes }) }
    }

    /// Seals the values written before there was a key, or with the spare one, and says how many. It first opens the
    /// sealed ones, so that a wrong key is refused rather than mixed with the right one.
    pub async fn seal_existing(&self) -> Result<usize> {
        let mut plain = Vec::new();
        for prefix in &self.policy.prefixes {
            let mut pages = self.inner.list(prefix);
            while let Some(page) = pages.try_next().await? {
                for mut entry in page.entries {
                    let is_due = self.policy.needs_sealing(&entry);
                    self.policy.open(&mut entry)?;
                    plain.extend(is_due.then_some(entry.key));
                }
            }
        }
        let sealed = stream::iter(plain).map(|key| self.seal_one(key)).buffer_unordered(32);
        sealed.try_fold(0, |count, sealed| async move { Ok(count + usize::from(sealed)) }).await
    }

    async fn seal_one(&self, key: String) -> Result<bool> {
        let Some(mut entry) = self.inner.get(&key).await?.filter(|entry| self.policy.needs_sealing(entry)) else {
            return Ok(false);
        };
        self.policy.open(&mut entry)?;
        let Entry { key, value, revision } = entry;
        let guards = vec![Guard::Unchanged { key: key.clone(), revision }];
        // A conflict is not retried, because another controller has just written the value anew.
        let outcome = self.commit(Txn { guards, writes: vec![Write::Put { key, value }] }).await?;
        Ok(matches!(outcome, Outcome::Committed(_)))
    }

    /// Opens each item of a stream, and ends it at the first error.
    fn opened<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + Unpin + 'static,
        open: fn(&Policy, &mut T) -> Result<()>,
    ) -> BoxStream<'static, Result<T>> {
        stream::try_unfold((items, self.policy.clone()), move |(mut items, policy)| async move {
            let Some(mut item) = items.try_next().await? else { return Ok(None) };
            open(&policy, &mut item)?;
            Ok(Some((item, (items, policy))))
        })
        .boxed()
    }
}

impl Policy {
    fn covers(&self, name: &str) -> bool {
        self.prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    fn needs_sealing(&self, entry: &Entry) -> bool {
        let sealed = entry.value.strip_prefix(MARKER).and_then(|marked| marked.get(1..));
        self.key.as_ref().is_some_and(|key| sealed.is_none_or(|sealed| key.open(&entry.key, sealed).is_none()))
    }

    fn seal(&self, name: &str, value: &mut Bytes) -> Result<()> {
        match &self.key {
            _ if !self.covers(name) => {}
            Some(key) => {
                *value = key
                    .seal(name, value)
                    .ok_or_else(|| StoreError::Unavailable(format!("no random numbers to encrypt {name} with")))?;
            }
            None if value.starts_with(MARKER) => {
                return Err(StoreError::Invalid(format!("the value of {name} would be mistaken for an encrypted one")));
            }
            None => {}
        }
        Ok(())
    }

    fn open(&self, entry: &mut Entry) -> Result<()> {
        let name = &entry.key;
        let marked = entry.value.strip_prefix(MARKER).filter(|_| self.covers(name));
        let Some((&format, sealed)) = marked.and_then(<[u8]>::split_first) else { return Ok(()) };
        if format > FORMAT {
            return Err(StoreError::newer_format(name, format.into(), FORMAT.into()));
        }
        let key = self.key.as_ref().ok_or_else(|| {
            StoreError::Corrupt(format!("{name} is encrypted; give the key file it was written with"))
        })?;
        entry.value = key.open(name, sealed).or_else(|| key.spare.as_ref()?.open(name, sealed)).ok_or_else(|| {
            StoreError::Corrupt(format!(
                "{name} was encrypted with another key, or is damaged; give the key file it was written with, if need be as --spare-secrets-key-file"
            ))
        })?;
        Ok(())
    }
}

fn open_page(policy: &Policy, page: &mut Page) -> Result<()> {
    page.entries.iter_mut().try_for_each(|entry| policy.open(entry))
}

#[async_trait]
impl Store for Sealed {
    async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let mut entry = self.inner.get(key).await?;
        entry.iter_mut().try_for_each(|entry| self.policy.open(entry))?;
        Ok(entry)
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, Result<Page>> {
        self.opened(self.inner.list(prefix), open_page)
    }

    fn list_in_parts(&self, prefix: &str, cuts: &[String]) -> BoxStream<'static, Result<Page>> {
        self.opened(self.inner.list_in_parts(prefix, cuts), open_page)
    }

    async fn commit(&self, mut txn: Txn) -> Result<Outcome> {
        for write in &mut txn.writes {
            if let Write::Put { key, value } = write {
                self.policy.seal(key, value)?;
            }
        }
        self.inner.commit(txn).await
    }

    fn watch(&self, prefix: &str, after: Revision) -> BoxStream<'static, Result<Batch>> {
        self.opened(self.inner.watch(prefix, after), |policy, batch| {
            batch.events.iter_mut().try_for_each(|event| match event {
                Event::Put(entry) => policy.open(entry),
                Event::Delete { .. } => Ok(()),
            })
        })
    }

    fn max_operations(&self) -> usize {
        self.inner.max_operations()
    }

    fn max_bytes(&self) -> usize {
        self.inner.max_bytes() - OVERHEAD * self.max_operations()
    }

    fn warning(&self) -> Option<&'static str> {
        self.inner.warning()
    }

    fn shared(&self) -> bool {
        self.inner.shared()
    }

    async fn campaign(&self, address: &str) -> Result<Leadership> {
        self.inner.campaign(address).await
    }

    fn candidates(&self) -> watch::Receiver<Vec<String>> {
        self.inner.candidates()
    }

    async fn controllers(&self) -> Result<Vec<crate::api::Controller>> {
        self.inner.controllers().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Memory;
    use crate::store::contract::{everything, put, value};

    fn sealed(inner: &Memory, key: Option<u8>) -> Sealed {
        let key = key.map(|byte| Key::parse(&[byte; KEY_BYTES]).unwrap());
        Sealed::new(Arc::new(inner.clone()), key, &["secrets/"])
    }

    #[tokio::test]
    async fn only_covered_values_are_sealed_and_every_read_opens_them() {
        let inner = Memory::new();
        let store = sealed(&inner, Some(1));
        let mut watch = store.watch("", 1);
        put(&store, "secrets/db", "hunter2").await;
        put(&store, "jobs/db", "plain").await;

        let stored = value(&inner, "secrets/db").await.unwrap();
        assert_eq!(stored.len(), 7 + OVERHEAD);
        assert!(!stored.windows(7).any(|window| window == b"hunter2"));
        assert_eq!(value(&inner, "jobs/db").await.unwrap(), "plain");
        let entry = store.get("secrets/db").await.unwrap().unwrap();
        assert_eq!(entry.value, "hunter2");
        assert_eq!(everything(&store).await[1].1, "hunter2");
        assert_eq!(watch.next().await.unwrap().unwrap().events, [Event::Put(entry)]);
    }

    #[tokio::test]
    async fn a_missing_key_a_wrong_key_and_a_moved_value_are_refused() {
        let inner = Memory::new();
        put(&sealed(&inner, Some(1)), "secrets/db", "hunter2").await;
        put(&inner, "secrets/moved", value(&inner, "secrets/db").await.unwrap()).await;
        for (key, name, complaint) in [
            (None, "secrets/db", "secrets/db is encrypted"),
            (Some(2), "secrets/db", "another key"),
            (Some(1), "secrets/moved", "another key"),
        ] {
            let error = sealed(&inner, key).get(name).await.unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    #[tokio::test]
    async fn existing_values_are_sealed_once_and_never_under_a_second_key() {
        let inner = Memory::new();
        let store = sealed(&inner, Some(1));
        put(&inner, "secrets/old", "plain").await;
        put(&store, "secrets/sealed", "new").await;
        assert!(sealed(&inner, Some(2)).seal_existing().await.is_err());
        assert_eq!(value(&store, "secrets/old").await.unwrap(), "plain");

        assert_eq!(store.seal_existing().await, Ok(1));
        assert_eq!(store.seal_existing().await, Ok(0));
        assert!(value(&inner, "secrets/old").await.unwrap().starts_with(MARKER));
        assert_eq!(value(&store, "secrets/old").await.unwrap(), "plain");
    }

    #[test]
    fn a_key_is_the_same_raw_in_hex_and_in_base64() {
        // Raw bytes that look like white space must not be trimmed.
        let raw = [b'\n'; KEY_BYTES];
        let sealed = Key::parse(&raw).unwrap().seal("k", b"v").unwrap();
        let base64 = base64::engine::general_purpose::STANDARD.encode(raw);
        for text in ["0a".repeat(32), "0A".repeat(32) + "\n", base64 + " \r\n"] {
            let key = Key::parse(text.as_bytes()).unwrap();
            assert_eq!(key.open("k", &sealed[MARKER.len() + 1..]).unwrap(), "v");
        }
        for text in ["", "password\n", &"0a".repeat(31), &"zz".repeat(32)] {
            assert!(Key::parse(text.as_bytes()).is_none(), "{text}");
        }
    }
}
