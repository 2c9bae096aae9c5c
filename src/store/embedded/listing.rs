//! Reading one snapshot page by page.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use redb::{ReadTransaction, ReadableTable};
use tokio::sync::mpsc;

use super::blocking;
use super::disk::{self, Disk, ENTRIES, META, REVISION_KEY};
use crate::store::{Page, Result, StoreError};

const PAGE_ENTRIES: usize = 1000;
const PAGE_BYTES: usize = 1 << 20;
/// A listing ends if its reader stalls for this long, because an open snapshot keeps the file from reusing space.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn list(disk: Arc<Disk>, prefix: String) -> BoxStream<'static, Result<Page>> {
    // The watch that follows this listing will need everything from here on.
    let cursor = disk.history.cursor(disk.history.head());
    let (sender, pages) = mpsc::channel(1);
    tokio::spawn(async move {
        if let Err(error) = send_pages(disk, prefix, &sender).await {
            let _ = sender.send(Err(error)).await;
        }
    });
    stream::try_unfold((pages, cursor, true), |(mut pages, cursor, more)| async move {
        if !more {
            return Ok(None);
        }
        let page: Page = pages.recv().await.ok_or(StoreError::Compacted)??;
        let more = page.more;
        Ok(Some((page, (pages, cursor, more))))
    })
    .boxed()
}

async fn send_pages(disk: Arc<Disk>, prefix: String, sender: &mpsc::Sender<Result<Page>>) -> Result<()> {
    let mut reader =
        blocking(move || Ok(Reader { snapshot: disk.begin_read()?, disk, next: prefix.clone(), prefix })).await?;
    loop {
        let (page, handed_back) = blocking(move || {
            let page = reader.page().map_err(|error| reader.disk.failed(error))?;
            Ok((page, reader))
        })
        .await?;
        reader = handed_back;
        let more = page.more;
        if sender.send_timeout(Ok(page), PATIENCE).await.is_err() || !more {
            return Ok(());
        }
    }
}

struct Reader {
    disk: Arc<Disk>,
    snapshot: ReadTransaction,
    prefix: String,
    /// Where the next page starts.
    next: String,
}

impl Reader {
    fn page(&mut self) -> Result<Page, redb::Error> {
        let revision = disk::number(&self.snapshot.open_table(META)?, REVISION_KEY)?;
        let mut page = Page { entries: Vec::new(), revision, more: false };
        let mut bytes = 0;
        let table = self.snapshot.open_table(ENTRIES)?;
        let start = std::mem::take(&mut self.next);
        for stored in table.range((Bound::Included(start.as_bytes()), Bound::Unbounded))? {
            let (key, value) = stored?;
            let key = String::from_utf8(key.value().to_vec())
                .map_err(|_| redb::Error::Corrupted("a key is not text".into()))?;
            if !key.starts_with(&self.prefix) {
                break;
            }
            if page.entries.len() == PAGE_ENTRIES || bytes >= PAGE_BYTES {
                page.more = true;
                self.next = key;
                break;
            }
            let entry = disk::entry(key, value.value());
            bytes += entry.value.len();
            page.entries.push(entry);
        }
        Ok(page)
    }
}
