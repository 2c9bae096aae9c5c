//! The backup file. Numbers are big-endian.
//!
//! ```text
//! "berth-backup\n"  format: u32  revision: u64
//! for each entry:   key length: u32  key  value length: u32  value
//! 0: u32            SHA-256 of all that came before
//! ```

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use bytes::{BufMut, Bytes};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use ring::digest::{Context, SHA256, SHA256_OUTPUT_LEN};

use crate::store::txn::MAX_KEY_BYTES;
use crate::store::{Result, Revision, Store, StoreError};

const MAGIC: &[u8; 13] = b"berth-backup\n";
const FORMAT: u32 = 1;
/// This is more than any back end stores. It keeps a damaged length from exhausting memory.
const MAX_VALUE_BYTES: usize = 16 << 20;

/// The bytes of a backup of everything under `prefix`, at one revision.
pub fn take(store: &dyn Store, prefix: &str) -> BoxStream<'static, Result<Bytes>> {
    let mut digest = Context::new(&SHA256);
    let mut first = true;
    let chunks = store.list(prefix).map_ok(move |page| {
        let mut chunk = Vec::new();
        if std::mem::take(&mut first) {
            chunk.put_slice(MAGIC);
            chunk.put_u32(FORMAT);
            chunk.put_u64(page.revision);
        }
        for field in page.entries.iter().flat_map(|entry| [entry.key.as_bytes(), &entry.value]) {
            chunk.put_u32(field.len() as u32);
            chunk.put_slice(field);
        }
        if !page.more {
            chunk.put_u32(0);
        }
        digest.update(&chunk);
        if !page.more {
            chunk.put_slice(digest.clone().finish().as_ref());
        }
        chunk.into()
    });
    chunks.boxed()
}

/// A backup file that has been read to its end and found whole.
#[derive(Debug)]
pub struct Backup {
    path: PathBuf,
    pub revision: Revision,
    pub count: usize,
}

impl Backup {
    /// Reads the whole file and checks it. This blocks the thread.
    pub fn verify(path: &Path) -> Result<Self> {
        let (mut reader, revision) = Reader::open(path)?;
        let mut count = 0;
        while reader.entry()?.is_some() {
            count += 1;
        }
        Ok(Self { path: path.to_owned(), revision, count })
    }

    /// Reads the file again, and ends with an error if it has been damaged meanwhile.
    pub fn entries(&self) -> Result<impl Iterator<Item = Result<(String, Bytes)>> + Send + use<>> {
        let mut reader = Some(Reader::open(&self.path)?.0);
        Ok(std::iter::from_fn(move || {
            let entry = reader.as_mut()?.entry().transpose();
            if !matches!(entry, Some(Ok(_))) {
                reader = None;
            }
            entry
        }))
    }
}

struct Reader {
    path: PathBuf,
    file: BufReader<File>,
    digest: Context,
}

impl Reader {
    fn open(path: &Path) -> Result<(Self, Revision)> {
        let file = BufReader::new(File::open(path).map_err(|error| unreadable(path, &error))?);
        let mut reader = Self { path: path.to_owned(), file, digest: Context::new(&SHA256) };
        if reader.array()? != *MAGIC {
            return Err(StoreError::Corrupt(format!(
                "{} is not a Berth backup; give a file made by `berth store backup`",
                path.display()
            )));
        }
        let format = u32::from_be_bytes(reader.array()?);
        if format > FORMAT {
            return Err(StoreError::newer_format(path.display(), format.into(), FORMAT.into()));
        }
        let revision = u64::from_be_bytes(reader.array()?);
        Ok((reader, revision))
    }

    fn entry(&mut self) -> Result<Option<(String, Bytes)>> {
        let key = self.field(MAX_KEY_BYTES)?;
        if key.is_empty() {
            return self.finish().map(|()| None);
        }
        let key = String::from_utf8(key).map_err(|_| self.damaged("a key is not text"))?;
        Ok(Some((key, self.field(MAX_VALUE_BYTES)?.into())))
    }

    fn finish(&mut self) -> Result<()> {
        let expected = self.digest.clone().finish();
        if self.array::<SHA256_OUTPUT_LEN>()? != expected.as_ref() {
            return Err(self.damaged("its checksum does not match"));
        }
        match self.file.read(&mut [0]).map_err(|error| unreadable(&self.path, &error))? {
            0 => Ok(()),
            _ => Err(self.damaged("it goes on past its end")),
        }
    }

    fn field(&mut self, limit: usize) -> Result<Vec<u8>> {
        let length = u32::from_be_bytes(self.array()?) as usize;
        if length > limit {
            return Err(self.damaged("an entry is impossibly long"));
        }
        let mut field = vec![0; length];
        self.fill(&mut field).map(|()| field)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        self.fill(&mut array).map(|()| array)
    }

    fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.damaged("it ends too soon"),
            _ => unreadable(&self.path, &error),
        })?;
        self.digest.update(buffer);
        Ok(())
    }

    fn damaged(&self, how: &str) -> StoreError {
        let path = self.path.display();
        StoreError::Corrupt(format!("the backup {path} is damaged: {how}; use another copy"))
    }
}

fn unreadable(path: &Path, error: &std::io::Error) -> StoreError {
    StoreError::Invalid(format!("cannot read the backup {}: {error}", path.display()))
}
